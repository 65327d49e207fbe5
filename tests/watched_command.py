"""The command line, noting what each rank trained and wrote. The first gets SIGTERM at `STOP_AT_STEP`."""

import os
import signal
import sys

import torch

from skipless import ranks
from skipless.cli.app import main
from skipless.training.clock import Clock
from skipless.training.trainer import Trainer

run, tick = Trainer.fit, Clock.tick


def noting(trainer, *args):
    finite = run(trainer, *args)
    labels = torch.cat([next(batches)[1] for batches in [iter(trainer.loader)] * 3])
    state = {"weights": trainer.trained.state_dict(), "spent": vars(trainer.clock.elapsed), "labels": labels}
    torch.save(state, f"rank{ranks.own()}.pt")
    return finite


def stopping(clock, *args):
    tick(clock, *args)
    if not ranks.own() and str(clock.elapsed.steps) == os.environ.get("STOP_AT_STEP"):
        signal.raise_signal(signal.SIGTERM)


def audit(event, args):
    changes = event in ("os.mkdir", "os.rename") or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR))
    if changes and "runs" in str(args[0]):
        os.close(os.open(f"wrote{os.environ.get('LOCAL_RANK', 0)}", os.O_CREAT))


Trainer.fit, Clock.tick = noting, stopping
sys.addaudithook(audit)
main()
