"""Accuracy, cost and NPU figures. An export needs the run that it names."""

from pathlib import Path

from measuring import Bench, Case, Cases, Figures, command


def cases(bench: Bench) -> Cases:
    runs, cifar, npu = bench.out / "quality", ["--data", bench.cifar10], ["--target", "ethos-u55-128"]
    ten = ["--data", bench.imagenette, "--only-these-classes", "--budget", 1]
    for depth, budget in ((20, 1), (56, 1), (56, 1.4)):
        words = ["convert", *bench.cifar_teacher(depth), *cifar, "--budget", budget]
        yield f"convert-cifar{depth}-{budget}", command(*words)
    for model, budget in ((["resnet18.tv_in1k"], 1.45), (bench.imagenet_teacher(), 1), (bench.imagenet_teacher(), 1.9)):
        words = ["convert", *model, "--data", bench.imagenet_mini, "--budget", budget]
        yield f"convert-{model[0].partition('.')[0]}-{budget}", command(*words)
    for model in ("resnet18", "resnet34", "resnet50"):
        yield (
            f"convert-{model}-a1",
            command("convert", f"{model}.a1_in1k", "--data", bench.imagenet_mini, "--budget", 1),
        )
    yield "convert-imagenette", command("convert", *bench.imagenet_teacher(), *ten)
    yield "resnet50-exact", command("convert", "resnet50")

    yield "digits-teacher", command("train", "--model", "cifar_resnet20", "--data", "digits", "--time", "30s")
    words = ["--teacher", runs / "digits-teacher", "--data", "digits", "--budget", 1, "--time", "30s"]
    yield "digits", command("distill", *words)
    for depth in (20, 56):
        distill = ["distill", "--teacher", *bench.cifar_teacher(depth), *cifar]
        for suffix, time in (("", "10m"), ("-1m", "1m"), ("-20m", "20m")):
            yield f"cifar{depth}{suffix}", command(*distill, "--budget", 1, "--time", time)
        yield f"cifar{depth}-20s", command(*distill, "--time", "20s")
    words = ["--teacher", *bench.cifar_teacher(56), *cifar, "--budget", 0.5, "--time", "30m"]
    yield "cifar56-half", command("distill", *words)
    yield "cifar20-exact", command("convert", *bench.cifar_teacher(20), *cifar, "--budget", 2, "--int8")
    yield "imagenette", command("distill", "--teacher", "resnet50", *ten)
    words = ["--teacher", "resnet50", "--data", bench.imagenette, "--finetune", "--budget", 1, "--time", "20m"]
    yield "finetuned", command("distill", *words)

    yield "npu-cifar20", command("export", runs / "cifar20", *npu)
    yield "npu-resnet50-unaligned", command("export", runs / "imagenette", *npu)
    yield "npu-resnet50", command("convert", "resnet50", *ten, *npu)

    def on_few(*words: object) -> Case:
        """For cost alone, so five photos a class will do."""

        def case(folder: Path) -> Figures:
            few = bench.linked("few", 50, bench.imagenette / "val", bench.imagenette / "train")
            return command(*words, "--data", few, *npu)(folder)

        return case

    for name in ("resnet18", "resnet34"):
        yield f"npu-{name}", on_few("convert", name, "--only-these-classes", "--budget", 1)
    yield "npu-repvgg", on_few("train", "--model", "repvgg-a0", "--epochs", 1)
    yield "report-resnet50", command("report", runs / "imagenette/teacher.onnx")
    for number in range(1, 11):
        file = runs / "cifar20/teacher.onnx"
        yield f"self-{number}", command("report", file, "--baseline", file)
