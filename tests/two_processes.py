"""Runs every case under DDP, and writes what each rank ends with."""

import networks
import torch
from projects import CASES, Module, loader, start, trainer

from skipless import ranks
from skipless.compress.allocation import Constraints
from skipless.compress.calibration import calibration_batches
from skipless.compress.regression import Regression
from skipless.compress.warm_start import warm_start
from skipless.rewrite.block_graph import extract_blocks


@torch.no_grad()
def calibrated(x):
    own = x.chunk(ranks.count())[ranks.own()]
    regression, block_graph = Regression(own.flatten(1).clone()), extract_blocks(trained, x)
    plan, student = warm_start(block_graph, 1.0, Constraints(), calibration_batches(block_graph, [x]))
    return {
        "statistics": [regression.mean, regression.gram, regression.fit(trained(own))[0]],
        "widths": [group.widths for group in plan],
        "errors": student(x) - trained(x),
    }


given, trained, states = torch.load("given.pt"), networks.Small().eval(), {}
trained.load_state_dict(given["weights"])
for case in CASES:
    network, callbacks = start(case, trained)
    module, fitter = Module(network), trainer(callbacks, devices=2, strategy="ddp", max_time={"hours": 1})
    torch.manual_seed(fitter.global_rank)
    fitter.fit(module, loader(given["digits"], 256, shuffle=True), loader(given["digits"], 128))
    callbacks[0].plain_model()
    states[case] = {name: value for name, value in module.state_dict().items() if ".running_" not in name}
torch.save(states, f"rank{fitter.global_rank}.pt")
with ranks.together():
    shared = calibrated(given["digits"][0][:1024])
if fitter.is_global_zero:
    torch.save([calibrated(given["digits"][0][:1024]), shared], "calibration.pt")
fitter.strategy.barrier()
