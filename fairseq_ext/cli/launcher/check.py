"""The check of fairseq that ``fairseq-ext setup`` runs in a process of its own."""

import platform
from importlib import import_module


def main() -> None:
    """Loads what training needs, in training's order, and prints the versions."""
    import_module("fairseq_cli.train")
    import_module("fairseq_ext")

    import fairseq
    import numpy as np
    import torch
    from fairseq import options
    from fairseq.data.data_utils import batch_by_size
    from fairseq.dataclass.utils import convert_namespace_to_omegaconf

    # Every fairseq command parses its options this way, which is what loads hydra.
    parser = options.get_generation_parser()
    convert_namespace_to_omegaconf(options.parse_args_and_arch(parser, ["data-bin"]))

    # This runs compiled code, which a clone may lack or have built for another NumPy.
    batch_by_size(np.arange(4, dtype=np.int64), lambda _: 1, max_tokens=2)
    print(
        f"Ready: fairseq {fairseq.__version__}, torch {torch.__version__}, "
        f"NumPy {np.__version__}, Python {platform.python_version()}"
    )


if __name__ == "__main__":
    main()
