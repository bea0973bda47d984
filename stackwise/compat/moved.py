"""Where the modules and names of earlier releases are now. Paths leave out `stackwise.`.

Programs import these paths, and pickles hold them, so a row stays for good.
"""

# The old path of a module: the module that has its names now.
MODULES = {
    "_extras": "extras",
    "_process": "process",
    "_text_files": "text_files",
    "data.arrays": "data.readers.arrays",
    "data.batching": "data.stages.batching",
    "data.bucketing": "data.legacy.bucketing",
    "data.counting": "data.legacy.counting",
    "data.datasets": "data.legacy.datasets",
    "data.editing": "data.stages.editing",
    "data.filtering": "data.stages.filtering",
    "data.labelled": "data.presets",
    "data.mixing": "data.stages.mixing",
    "data.noise": "data.stages.noise",
    "data.orders": "data.streams.orders",
    "data.positions": "data.streams.positions",
    "data.preprocessing": "data.legacy.preprocessing",
    "data.sequences": "data.stages.sequences",
    "data.sources": "data.streams.sources",
    "data.spooling": "data.streams.spooling",
    "data.synthetic": "data.legacy.synthetic",
    "data.tables": "data.readers.tables",
    "data.text_files": "data.readers.text_files",
    "data.tokenizing": "data.stages.tokenizing",
    "fastmath.jax_backend": "fastmath.backends.jax.backend",
    "fastmath.jax_kernels": "fastmath.backends.jax.kernels",
    "fastmath.jax_lazily": "fastmath.backends.jax.lazy",
    "fastmath.jax_sharding": "fastmath.backends.jax.sharding",
    "fastmath.loops": "fastmath.transforms",
    "fastmath.mapped_axes": "fastmath.backends.mapped_axes",
    "fastmath.numpy_backend": "fastmath.backends.numpy.backend",
    "fastmath.optimizations": "fastmath.settings",
    "fastmath.precision": "fastmath.settings",
    "fastmath.protocol": "fastmath.backends.protocol",
    "fastmath.tensorflow_backend": "fastmath.backends.tensorflow",
    "fastmath.threefry": "fastmath.backends.numpy.threefry",
    "layers._validation": "layers.validation",
    "layers.methods.auxiliary": "layers.metrics.auxiliary",
    "layers.methods.clustering": "layers.clustering",
    "layers.methods.contrast": "layers.contrastive",
    "layers.methods.ensembles": "layers.ensembles",
    "layers.methods.retrieval": "layers.attention.retrieval",
    "layers.methods.statistics": "layers.running_statistics",
    "layers.methods.weight_noise": "layers.core.weight_noise",
    "layers.surgery": "layers.adapters",
    "models._parts": "models.parts",
}

# A module of today: {a name that it used to have: where that is now}.
NAMES: dict[str, dict[str, str]] = {
    "data.streams": {
        name: f"data.{name}"
        for name in ("Filter", "Map", "Prefetch", "Serial", "Shuffle", "UniformlySeek", "shuffle")
    },
    "fastmath.transforms": {"disable_jit": "fastmath.disable_jit"},
}
