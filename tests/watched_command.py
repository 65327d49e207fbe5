"""The command line, noting for each rank what it trained and which files it wrote."""

import os
import sys

import torch

from skipless import ranks
from skipless.cli.app import main
from skipless.training.course import Course

run = Course.run


def noting(course, *args):
    finite = run(course, *args)
    labels = torch.cat([next(batches)[1] for batches in [iter(course.feed)] * 3])
    state = {"weights": course.trained.state_dict(), "spent": vars(course.clock.spent), "labels": labels}
    torch.save(state, f"rank{ranks.own()}.pt")
    return finite


def audit(event, args):
    changes = event in ("os.mkdir", "os.rename") or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR))
    if changes and "runs" in str(args[0]):
        os.close(os.open(f"wrote{os.environ.get('LOCAL_RANK', 0)}", os.O_CREAT))


Course.run = noting
sys.addaudithook(audit)
main()
