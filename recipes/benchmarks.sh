#!/usr/bin/env bash
# The runs behind docs/benchmarks.md, about three hours on two cores.
# Usage: benchmarks.sh CIFAR10_FOLDER TEACHERS_FOLDER IMAGENETTE_FOLDER IMAGENET_MINI_FOLDER OUT [NAME...]
set -uo pipefail
cifar=$1 teachers=$2 imagenette=$3 mini=$4 out=$5
shift 5
wanted=" $* "
mkdir -p "$out"

run() {
    local name=$1
    shift
    [[ $wanted == "  " || $wanted == *" $name "* ]] || return 0
    echo "== $name"
    python - skipless "$@" --out "$out/$name" <<'PYTHON'
import resource, subprocess, sys, time

start = time.monotonic()
status = subprocess.run(sys.argv[1:]).returncode
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(f"Exit status {status}, {time.monotonic() - start:.0f} s, peak memory {peak * 1024 / 1e9:.1f} GB")
PYTHON
}

for row in 20:1 56:1 56:1.4; do
    weights=$teachers/cifar10-resnet${row%:*}.th
    run "convert-cifar${row/:/-}" convert "cifar_resnet${row%:*}" --weights "$weights" --data "$cifar" --budget "${row#*:}"
done
for row in 50:1 18:1.45 50:1.9; do
    run "convert-resnet${row/:/-}" convert "resnet${row%:*}.tv_in1k" --data "$mini" --budget "${row#*:}"
done
run convert-imagenette convert resnet50.tv_in1k --data "$imagenette" --only-these-classes --budget 1
run finetuned distill --teacher resnet50 --data "$imagenette" --finetune --budget 1 --time 20m

run digits-teacher train --model cifar_resnet20 --data digits --time 30s
run digits distill --teacher "$out/digits-teacher" --data digits --budget 1 --time 30s
run resnet50-exact convert resnet50
for depth in 20 56; do
    teacher=(--teacher "cifar_resnet$depth" --weights "$teachers/cifar10-resnet$depth.th" --data "$cifar")
    run "cifar$depth" distill "${teacher[@]}" --budget 1 --time 10m
    run "cifar$depth-20s" distill "${teacher[@]}" --time 20s
done
teacher=(--teacher cifar_resnet20 --weights "$teachers/cifar10-resnet20.th" --data "$cifar")
run cifar20-1m distill "${teacher[@]}" --budget 1 --time 1m
run cifar20-dirac-1m distill "${teacher[@]}" --init dirac --time 1m
run imagenette distill --teacher resnet50 --data "$imagenette" --only-these-classes --budget 1
run cifar20-exact distill "${teacher[@]}" --budget 2 --int8

npu=(--target ethos-u55-128)
run npu-cifar20 export "$out/cifar20" "${npu[@]}"
run npu-resnet50-unaligned export "$out/imagenette" "${npu[@]}"
run npu-resnet50 distill --teacher resnet50 --data "$imagenette" --only-these-classes --budget 1 --epochs 0 "${npu[@]}"
# These are for cost alone, so five photos a class will do.
for class in "$imagenette"/train/*/; do
    mkdir -p "$out/few/$(basename "$class")"
    photos=("$class"*)
    cp "${photos[@]:0:5}" "$out/few/$(basename "$class")"
done
for name in resnet18 resnet34; do
    run "npu-$name" distill --teacher "$name" --data "$out/few" --only-these-classes --budget 1 --epochs 0 --max-drop 100 "${npu[@]}"
done
run npu-repvgg train --model repvgg-a0 --data "$out/few" --epochs 1 "${npu[@]}"
run report-resnet50 report "$out/imagenette/teacher.onnx"
for number in $(seq 10); do
    run "self-$number" report "$out/cifar20/teacher.onnx" --baseline "$out/cifar20/teacher.onnx"
done
