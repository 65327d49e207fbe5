from skipless.cli.app import main

main()
