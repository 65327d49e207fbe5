"""The keys of report.json. A key is absent where a command has nothing to say under it."""

from typing import Any, Literal, TypedDict

type Role = Literal["teacher", "result", "same_size"]
type Interval = tuple[float, float]


class Latency(TypedDict, total=False):
    latency_ms: float
    latency_quartiles_ms: Interval
    latency_ratio: float  # To the first network.
    latency_ratio_interval_99: Interval


class Network(Latency, total=False):
    name: str
    plain: bool
    skips: int
    gates: list[str]
    accuracy: float | None
    parameters: int
    macs: int
    peak_activation_bytes: int
    layers: list[dict[str, Any]]
    utilisation: list[dict[str, Any]]
    opset: int
    error_against_pytorch: float
    class_mapping: str
    exact: bool
    why_exact: str
    error_against_teacher: float
    plan: list[dict[str, Any]]
    kept: list[dict[str, str]]  # The skips that stay, and why.
    untrained: bool  # Its skips were only deleted, to show the cost.
    command: str  # That would train it.


class ComparisonFacts(TypedDict):
    """In percentage points."""

    images: int
    classes: int
    teacher_accuracy: float | None
    accuracy: float | None
    agreement: float
    drop: float
    standard_error: float
    drop_interval_95: Interval


class DataFacts(TypedDict, total=False):
    name: str
    fitted_on: int
    set_aside: int
    chosen_on: int
    quoted: int
    quoted_on: str
    unreadable: list[str]
    left_out: list[str]
    may_overlap: bool
    generated: bool


class Limits(TypedDict, total=False):
    budget: float | None
    max_drop: float
    max_sram: float | None
    max_flash: float | None
    keep_gates: bool
    only: list[str]


class Training(TypedDict, total=False):
    methods: list[str]
    init: str
    keeps_layers: bool
    keeps_skips: bool
    seconds: float
    epochs: float
    steps: int
    waiting_seconds: float
    start_seconds: float
    candidates: list[dict[str, Any]]
    curves: dict[str, list[tuple[float, float]]]


class Int8Network(Latency, total=False):
    accuracy: float | None
    mends: str
    errors: dict[str, float]


class Int8Facts(TypedDict, total=False):
    teacher: Int8Network
    result: Int8Network
    against_float: ComparisonFacts
    comparison: ComparisonFacts  # With the float teacher.
    calibrated_on: int
    data: DataFacts


class Report(TypedDict, total=False):
    format_version: int
    command: str
    name: str
    folder: str
    status: Literal["ok", "limit-missed"]
    verdict: str
    next_steps: list[str]
    summary: list[str]
    titles: dict[Role, str]
    teacher: Network
    result: Network
    same_size: Network
    comparison: ComparisonFacts
    fidelity: dict[
        str, Any
    ]  # For outputs that are no classes: their sizes, and each file's distances from the teacher's.
    metric: dict[str, Any]
    optimization: dict[str, Any]
    int8: Int8Facts
    target: dict[str, Any]  # The fields of its file, with `misfits`, `padded` and which network was `checked`.
    npu: dict[str, Any]
    limits: Limits
    data: DataFacts
    preprocessing: dict[str, Any]
    classes: list[str] | None
    training: Training
    seconds: dict[str, float]
    basis: dict[str, str]
    runtime: str
    device: str
    input_shapes: list[str]
    # What `export` adds on its main file.
    file: str
    plain: bool
    skips: int
    opset: int
    error_against_pytorch: float


class Inspection(TypedDict, total=False):
    format_version: int
    model: str
    input: list[int]
    skips: list[dict[str, Any]]
    blocks: list[dict[str, Any]]
    gates: list[str]
    macs: int
    exact_macs: int | None
    parameters: int
    peak_activation_bytes: int
    obstacle: str | None
    utilisation: list[dict[str, Any]]
    lesions: dict[str, Any]
    kept: list[dict[str, str]]
    target: dict[str, Any]
    notes: list[str]
