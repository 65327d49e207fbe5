"""Every method: the name that options and recipes give it, and its class."""

# As text, so that `skipless --help` can list them without waiting for torch.
CATALOGUE = {
    "residual-distillation": "residual_distillation.ResidualDistillation",
    "phase-out": "phase_out.PhaseOut",
    "published-phase-out": "phase_out.PublishedPhaseOut",
    "dirac": "dirac.Dirac",
    "repvgg": "repvgg.RepVGG",
    "qarepvgg": "repvgg.QARepVGG",
    "merged-repvgg": "repvgg.MergedRepVGG",
    "kd": "kd.KD",
    "lit": "lit.LIT",
    "tailor": "tailor.Tailor",
    "cut": "cut.Cut",
    "neural-rejuvenation": "resizing.NeuralRejuvenation",
    "network-slimming": "resizing.NetworkSlimming",
    "morphnet": "resizing.MorphNet",
    "l1-pruning": "resizing.L1Pruning",
    "random-out": "resizing.RandomOut",
    "magnitude-pruning": "masking.MagnitudePruning",
    "dsd": "masking.DSD",
}
DEFAULT_METHOD = "residual-distillation"
BLOCKLESS_METHOD = "kd"  # The default where there are no blocks to match.
