"""Resizing and masking. What every method promises is in test_contract.py."""

import copy
import logging
from pathlib import Path

import networks
import pytest
import pytorch_lightning as pl
import torch
from conftest import NETWORKS, fitted_on
from helpers import assert_refused
from hypothesis import given, settings
from hypothesis import strategies as st
from projects import Module, loader, trainer
from torch import nn
from torch.nn import functional as F

import skipless
from skipless.compress.refitting import refitting_readers
from skipless.compress.resizer import Change, ChannelResizer
from skipless.deploy.structure import read_structure
from skipless.graph.channels import Channels
from skipless.graph.cost import graph_cost
from skipless.graph.trace import trace
from skipless.graph.utilisation import utilisation
from skipless.methods.combining import from_specs
from skipless.methods.importance import l1, scanned
from skipless.nn.attention import CrossAttention
from skipless.nn.modes import evaluating, relative_error
from skipless.tasks import accuracy
from skipless.training.checkpoint import Checkpoint
from skipless.training.clock import Clock
from skipless.zoo.cifar import CifarResNet

X = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def cost(network):
    return graph_cost(trace(network, X))


def run(network, digits, specs, steps=30, lr=3e-3, after=lambda *_: None, **shared):
    """A loop of a user's own."""
    torch.manual_seed(0)
    method, (x, y) = from_specs(specs.items(), **shared), digits[0]
    student = method.prepare(network, [x[:256]]).train()
    optimiser = torch.optim.AdamW(student.parameters(), lr)
    for step in range(steps):
        chosen = torch.randint(len(x), (32,))
        method.step(step / steps)
        with method.watching(student):
            loss = F.cross_entropy(student(x[chosen]), y[chosen])
        optimiser.zero_grad()
        method.total(loss, y[chosen]).backward()
        optimiser.step()
        after(step, student, method.stepped((step + 1) / steps, [optimiser]))
    method.end()
    return method, student


def chain(*widths):
    pairs = zip((3, *widths), widths, strict=False)
    layers = [nn.Sequential(networks.conv_bn(*pair), nn.ReLU()) for pair in pairs]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10))


@settings(max_examples=15)
@given(st.sampled_from([None, networks.basic, networks.bottleneck, networks.inverted]), st.booleans(), st.data())
def test_rescaling_and_new_channels_change_no_output(block, attention, data):
    model = networks.randomised(networks.Small(block=block) if block else chain(5, 7, 6)).double()
    before, channels = model(X.double()), Channels(model, X.double())
    resizer = ChannelResizer(model, channels.layers)
    survivors = resizer.widths()
    widths = [width + data.draw(st.integers(0, 5)) for width in survivors]
    for layer in filter(lambda layer: layer.scalable, channels.layers):
        resizer.scale(layer, 1 + 9 * torch.rand(layer.width))
    resizer.resize([Change(torch.randperm(old), new) for old, new in zip(survivors, widths, strict=True)])
    assert channels.layers and graph_cost(trace(model, X.double())) == channels.cost(widths)
    resizer.attend(survivors if attention else widths)
    assert relative_error(model(X.double()), before) < 1e-9


def test_channels_that_an_add_or_a_fixed_number_ties_stay():
    assert [layer.members[0] for layer in Channels(CifarResNet(8), X).layers] == [
        f"layer{n}.0.conv1" for n in (1, 2, 3)
    ]

    class Counting(nn.Sequential):
        def forward(self, x):
            return self[-1](self[2](self[1](self[0](x))).view(-1, 6))

    assert len(Channels(Counting(*chain(4, 6)), X).layers) == 1


@pytest.fixture(scope="module")
def wide(digits):
    torch.manual_seed(0)
    return run(CifarResNet(8), digits, {"dsd": {"sparsity": 0}}, 80, 1e-2)[1].eval()


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("name", "options", "budget"),
    [
        ("neural-rejuvenation", {}, 1),
        ("neural-rejuvenation", {"measure": "parameters", "rounds": 2, "threshold": 0.5, "spare": 0}, 1),
        ("neural-rejuvenation", {"cross": "apart"}, 0.5),
        ("morphnet", {}, 0.5),
        ("network-slimming", {}, 0.5),
        ("l1-pruning", {}, 0.5),
        ("random-out", {}, 0.5),
    ],
)
def test_it_spends_the_budget_by_a_third_of_the_run_on_channels_that_live(wide, digits, name, options, budget):
    fired, specs = [], {name: options, "kd": {}}
    method, student = run(
        wide, digits, specs, 75, after=lambda step, _, resized: fired.extend([step] * resized), budget=budget
    )
    plain, whole, (x, y) = method.convert(student), cost(wide), digits[1]
    shares = {measure: getattr(cost(plain), measure) / getattr(whole, measure) for measure in ("macs", "parameters")}
    prunes = name in ("network-slimming", "l1-pruning")
    assert 0.99 * budget <= shares[options.get("measure", "macs")]
    assert max(shares.values()) <= budget and cost(plain).peak_activations <= whole.peak_activations
    assert len(fired) == method.methods[-1 if name != "l1-pruning" else 1].rounds and fired[-1] < 25
    state = method.states()[name]
    assert (state["widths"] == state["survivors"]) == prunes or name == "random-out"
    assert all(layer["live"] == layer["channels"] for layer in utilisation(plain, X, [x]))
    assert skipless.find_skips(plain, X) == [] and accuracy(plain(x), y) > 80


def test_the_dead_go_the_weak_are_raised_and_the_output_stays():
    model = networks.randomised(chain(16, 16, 16))
    for layer, dead in zip(model, (10, 4, 10), strict=False):
        for parameter in layer[0][1].parameters():
            parameter.data[:dead] = 0
            parameter.data[-1] *= 0.1
    method = from_specs([("neural-rejuvenation", {})])
    student = method.prepare(model, [X.repeat(2, 1, 1, 1) + torch.arange(8).view(-1, 1, 1, 1) / 8]).eval()
    assert method.stepped(0.05, []) and method.states()["neural-rejuvenation"]["survivors"] == [6, 12, 6]
    assert relative_error(student(X), model(X)) < 1e-5
    assert min(norm.weight.abs().min() for norm in student.modules() if isinstance(norm, nn.BatchNorm2d)) > 0.499
    first, second, third = method.states()["neural-rejuvenation"]["widths"]
    assert second / 12 == pytest.approx(first / 6, rel=0.2) and abs(first - third) <= 2 and first > 8


@pytest.mark.parametrize("cross", ["apart", "connected", "cross-attention"])
def test_the_cross_connections(digits, cross, tmp_path):
    torch.manual_seed(0)
    method, student = run(chain(12, 12, 12), digits, {"neural-rejuvenation": {"cross": cross}})
    (inputs, outputs, _), weight = (
        method.states()["neural-rejuvenation"]["survivors"],
        method.methods[0].resizer.weight("1.0.0.plain1"),
    )
    assert weight[:outputs, inputs:].any() == weight[outputs:, :inputs].any() == (cross != "apart")
    assert weight[outputs:, inputs:].all() and student[-1].weight.all()
    content = skipless.export_onnx(method.convert(student), X[:1], tmp_path / "model.onnx").read_bytes()
    assert read_structure(content).plain == (method.why_forked() is None) == (cross != "cross-attention")
    again = from_specs([("neural-rejuvenation", {"cross": cross})]).restore(chain(12, 12, 12), X, method.layout())
    again.load_state_dict(student.state_dict())
    skipless.save(student, tmp_path / "model.safetensors")
    for copied in (again.eval(), skipless.load(tmp_path / "model.safetensors")):
        assert relative_error(copied(X), student.eval()(X)) < 1e-5


def test_cross_attention_is_the_papers():
    conv, x = nn.Conv2d(3, 2, 1, bias=False), torch.randn(5, 3, 1, 1)
    weight, (old, new) = conv.weight.flatten(1), x.flatten(1).split([2, 1], 1)
    own, cross = (old @ weight[0, :2], new @ weight[1, 2:]), (new @ weight[0, 2:], old @ weight[1, :2])
    wanted = torch.stack([a + 2 * a.sigmoid() * b for a, b in zip(own, cross, strict=True)], 1)
    torch.testing.assert_close(CrossAttention(conv, 1, 2)(x).flatten(1), wanted)


def test_the_penalty_rises_only_while_utilisation_stalls_and_a_miss_is_explained(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("skipless"), "propagate", True)
    method = from_specs([("neural-rejuvenation", {"by": None})])
    student, strengths, method.epochs = method.prepare(CifarResNet(8), [X]), [], 5
    for epoch in range(5):
        method.step(epoch / 5)
        student.layer1[0].bn1.weight.data[: 4 * (epoch >= 2)] = 0
        assert not method.stepped((epoch + 1) / 5, [])
        strengths.append(method.logs()["sparsity_lambda"].item())
    assert strengths[:4] == pytest.approx([5e-5, 1e-4, 1e-4, 1.5e-4])
    assert "never reached its threshold of 0.50" in caplog.text and "nearest that it reached is 0.91" in caplog.text


def test_morphnet_charges_a_channel_what_it_costs():
    method = from_specs([("morphnet", {})])
    student = method.prepare(CifarResNet(8), [X])
    method.loss().backward()
    pulls = [layer[0].bn1.weight.grad[0].item() for layer in (student.layer1, student.layer2, student.layer3)]
    assert [pull / pulls[0] for pull in pulls] == pytest.approx([1, 48 * 16 / (32 * 64), 96 * 4 / (32 * 64)])


def test_the_scan_prunes_where_the_output_suffers_least(wide, digits):
    idle = copy.deepcopy(wide)
    idle.layer1[0].bn2.weight.data *= 1e-3
    method, _ = run(idle, digits, {"l1-pruning": {}}, 1, 0, budget=0.8)
    first, *later = method.states()["l1-pruning"]["widths"]
    assert first / 16 < 0.5 * min(later[0] / 32, later[1] / 64)


def test_the_scan_takes_a_constant_channel_for_free_and_never_finds_the_rest_of_a_layer_cheaper(wide, digits):
    network, x = copy.deepcopy(wide), digits[0][0][:32]
    network.layer1[0].bn1.weight.data[:4], network.layer1[0].bn1.bias.data[:4] = 0, 3
    resizer = ChannelResizer(network, Channels(network, x[:1]).layers)
    scores = [l1(resizer, layer) for layer in resizer.layers]
    harms = scanned(resizer, scores, x)
    assert harms[0][:4].max() < 1e-7 < harms[0][4:].min()
    assert all((harm[score.argsort()].diff() > 0).all() for harm, score in zip(harms, scores, strict=True))


def test_random_out_restarts_the_filters_that_get_no_gradient(wide, digits):
    stuck = copy.deepcopy(wide)
    stuck.layer2[0].bn1.bias.data[:5] = -50
    method, student = run(stuck, digits, {"random-out": {"rounds": 1}}, 6)
    assert method.states()["random-out"]["survivors"][1] == 27 and method.states()["random-out"]["widths"] == [
        16,
        32,
        64,
    ]
    assert student.layer2[0].bn1.bias.min() > -5 and student.layer2[0].conv1.weight.grad[27:].flatten(1).any(1).all()


@pytest.mark.parametrize(("name", "shares"), [("magnitude-pruning", [0, 0.5, 0.5, 0.5]), ("dsd", [0, 0.3, 0.3, 0])])
def test_masks_hold_the_smallest_weights_at_zero(trained, digits, name, shares):
    weights = []
    run(trained, digits, {name: {}}, 9, 1e-6, lambda _, student, __: weights.append(student.fc.weight.detach().clone()))
    assert [(weights[step] == 0).float().mean().item() for step in (1, 2, 5, 8)] == pytest.approx(shares)
    gone = weights[5] == 0
    assert weights[1][gone].abs().max() < weights[1][~gone].abs().min() and weights[8][gone].abs().max() < 1e-4


@pytest.mark.parametrize(("name", "budget"), [("magnitude-pruning", 1), ("morphnet", 0.5)])
def test_a_network_is_not_delivered_before_it_is_pruned(wide, name, budget):
    method = from_specs([(name, {})], budget=budget)
    student = method.prepare(wide, [X])
    with pytest.raises(skipless.InputError, match="has not been"):
        method.convert(student)
    method.end()
    assert (
        sum(parameter.count_nonzero() for parameter in method.convert(student).parameters())
        < 0.55 * cost(wide).parameters
    )


def test_a_channel_that_pruning_cuts_off_goes(wide, digits):
    faint = copy.deepcopy(wide)
    faint.layer2[0].conv2.weight.data[:, :3] *= 1e-4
    faint.layer2[0].conv1.weight.data[3] *= 1e-4
    assert run(faint, digits, {"magnitude-pruning": {}}, 3, 1e-6)[1].layer2[0].conv1.out_channels == 28


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, torch.optim.Adafactor])
def test_alone_on_a_residual_network_with_a_scheduler_and_averaging(trained, digits, kind, tmp_path):
    class Scheduled(Module):
        def configure_optimizers(self):
            groups = [{"params": [p for p in self.parameters() if (p.ndim > 1) == wide]} for wide in (True, False)]
            optimiser = kind(groups, 1e-3, **({"momentum": 0.9} if kind is torch.optim.SGD else {}))
            return [optimiser], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimiser, 1, 0.5), "interval": "step"}]

    module, callback = Scheduled(copy.deepcopy(trained).train()), skipless.NeuralRejuvenation(budget=0.8)
    fitter = trainer([callback, pl.callbacks.WeightAveraging()])
    fitter.fit(module, loader(digits[0]), loader(digits[1]))
    (optimiser,) = fitter.optimizers
    assert set(optimiser.state) == set(module.parameters()) and optimiser.param_groups[1]["lr"] == 1e-3 / 2**8
    assert kind is not torch.optim.AdamW or {state["step"].item() for state in optimiser.state.values()} == {8}
    assert len(skipless.find_skips(module.network, X)) == 3 and cost(module.network).macs <= 0.8 * cost(trained).macs
    with pytest.raises(skipless.InputError, match="its skips stay"):
        callback.plain_model()
    fitter.save_checkpoint(tmp_path / "last.ckpt")
    with evaluating(module):
        assert relative_error(skipless.load(tmp_path / "last.ckpt")(X), module.network(X)) < 1e-4


@pytest.mark.journey
def test_the_commands_take_them_by_name(cli, teacher):
    words = ["--data", "digits", "--method", "morphnet", "--budget", 0.7, "--json"]
    own = cli("train", "--model", f"{NETWORKS}:Small", *words, "--epochs", 2, "--out", "own").json
    first, later = (
        cli("distill", *teacher, *words, *more).json for more in (["--epochs", 0], ["--epochs", 10, "--resume"])
    )
    assert own["status"] == "ok" and own["result"]["skips"] == 3 and later["result"]["accuracy"] > 85
    assert later["training"]["methods"] == ["morphnet", "residual-distillation"] and later["result"]["plain"]
    assert all(0.6 < each["result"]["macs"] / first["teacher"]["macs"] <= 0.7 for each in (own, first, later))
    assert own["result"]["utilisation"] == cli("inspect", "own", "--json").json["utilisation"] != []


@pytest.mark.journey
def test_a_command_stopped_after_the_resizing_goes_on_at_the_new_widths(cli, teacher, monkeypatch):
    words = ["distill", *teacher, "--data", "digits", "--method", "morphnet", "--budget", 0.7, "--epochs", 1, "--json"]

    def stop_late(clock, *elapsed, tick=Clock.tick):
        tick(clock, *elapsed)
        if clock.progress > 0.5:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Clock, "tick", stop_late)
        assert cli(*words, "--out", "run").status == 130
    path = Path("run/checkpoints/student-0.7.pt")
    stopped = Checkpoint.open(path).live["parts"]["morphnet"]
    assert cli(*words, "--out", "run", "--resume").json["training"]["epochs"] == pytest.approx(1)
    assert Checkpoint.open(path).best["parts"]["morphnet"] == stopped and stopped["round"] == 1


def test_inspect_counts_the_live_channels(cli, trained, teacher):
    weights = copy.deepcopy(trained.state_dict())
    weights["stem.0.1.weight"][:2] *= 1e-3
    torch.save(weights, "dying.pt")
    result = cli("inspect", teacher[1], "--weights", "dying.pt", "--input-size", 8)
    assert ["stem.0.0", "8", "6", "75%"] in [line.split() for line in result.out.splitlines()]


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("skipinit --method neural-rejuvenation", "no layer that can be resized has one. Use l1-pruning"),
        (
            "resnet --method morphnet --budget 0.01",
            "too low for morphnet, as part of the network cannot be resized. Give at least 0.05",
        ),
        ("resnet --method dsd --budget 0.5", "Give at least 1"),
        ("resnet --method morphnet,phase-out", "still fading"),
        ("resnet --method morphnet,dirac", "cannot be combined"),
        ("resnet --budget 0.5", "needs a method"),
    ],
)
def test_what_cannot_work_is_refused_before_training(cli, words, phrase):
    assert_refused(cli("train", "--data", "digits", "--model", *words.split()), phrase)


@pytest.mark.parametrize(("threshold", "nearest"), [(0.01, "0.16"), (1.5, "0.99")])
def test_a_threshold_out_of_reach_names_the_nearest(threshold, nearest):
    with pytest.raises(skipless.InputError, match=f"The nearest is {nearest}"):
        from_specs([("neural-rejuvenation", {"threshold": threshold})]).prepare(CifarResNet(8), [X])


@pytest.mark.parametrize("build", [networks.bottlenecks, networks.preactivated])
def test_a_warm_start_for_resizing_leaves_every_hidden_layer_free(build, digits):
    method = from_specs([("morphnet", {}), ("residual-distillation", {})])
    student = method.prepare(fitted_on(build(), digits, steps=60), [digits[0][0][:128]])
    hidden = sum(len(group["widths"]) for group in method.plan)
    assert sum(".plain" in layer.members[0] for layer in method.methods[0].channels.layers) == hidden > 0
    assert {conv.groups for conv in student.modules() if isinstance(conv, nn.Conv2d)} == {1}


@pytest.mark.parametrize("padding", [0, 1, "same"])
def test_the_readers_make_up_for_channels_that_others_can_stand_in_for(digits, padding):
    torch.manual_seed(0)
    model, (x, _), (unseen, _) = chain(8, 8), *digits
    model[1][0][0] = nn.Conv2d(8, 8, 3, padding=padding, bias=False)
    networks.randomised(model)
    for conv, norm in (layer[0] for layer in model[:2]):  # The second half of each layer repeats the first.
        for values in (conv.weight, norm.weight, norm.bias, norm.running_mean, norm.running_var):
            values.data[4:] = values.data[:4]
        norm.weight.data[3], norm.bias.data[3] = norm.weight.data[7], norm.bias.data[7] = 0, 2  # But for a constant.
    unfitted, wanted, kept = copy.deepcopy(model), model(unseen), torch.arange(3)
    resizer, other = (ChannelResizer(each, Channels(each, X).layers) for each in (model, unfitted))
    other.resize([Change(kept, 3)] * 2)
    with refitting_readers(resizer, x, {layer.members[0]: kept for layer in resizer.layers}):
        resizer.resize([Change(kept, 3)] * 2)
    assert relative_error(model(unseen), wanted) < 0.3 * relative_error(unfitted(unseen), wanted)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ["l1-pruning", "neural-rejuvenation", "network-slimming", "random-out"])
def test_a_warm_start_survives_the_moment_of_a_resize(trained, digits, name):
    (x, y), scores = digits[1], []

    def score(_, student, resized):
        with evaluating(student):
            scores.extend([accuracy(student(x), y)] * resized)

    run(trained, digits, {name: {}, "residual-distillation": {}}, 24, 1e-4, score, budget=0.8)
    assert min(scores) > 85
