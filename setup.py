"""Packaging for fairseq-ext. Tool settings are in pyproject.toml."""

from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

START_UP_FILE = "fairseq_ext/compat/fairseq_ext.pth"

# Importing anything under fairseq_ext imports fairseq and torch. These two packages
# have to run before that can work, so each is also installed under a top-level name.
STANDALONE_PACKAGES = {
    "_fairseq_ext_compat": "fairseq_ext/compat",
    "_fairseq_ext_launcher": "fairseq_ext/cli/launcher",
}

PLOT = ["matplotlib"]
IMAGES = ["Pillow"]
AUDIO = ["editdistance", "kaldi-native-fbank>=1.20", "soundfile>=0.12", "soxr>=0.4"]
TOKENIZERS = ["tokenizers>=0.22"]
BPE = ["subword-nmt>=0.3.8"]
MOSES = ["sacremoses>=0.2"]


class BuildWithStartUpFile(build_py):
    """Puts the .pth file at the root of the wheel, where Python will run it."""

    def run(self) -> None:
        super().run()
        # An editable wheel discards build_lib and is packed from install_lib.
        root = (
            self.get_finalized_command("install").install_lib
            if self.editable_mode
            else self.build_lib
        )
        self.copy_file(START_UP_FILE, str(Path(root, Path(START_UP_FILE).name)))


readme = Path(__file__).with_name("README.md")

setup(
    name="fairseq-ext",
    version="0.4.0",
    description="Exact, replayable corpus mixing and composable datasets for fairseq",
    long_description=readme.read_text(encoding="utf-8") if readme.exists() else "",
    long_description_content_type="text/markdown",
    author="fairseq-ext contributors",
    license="MIT",
    classifiers=[
        "Intended Audience :: Science/Research",
        "Programming Language :: Python :: 3.10",
        "Programming Language :: Python :: 3.11",
        "Programming Language :: Python :: 3.12",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
    # hydra 1.0.7, which fairseq requires, does not import on Python 3.13.
    python_requires=">=3.10,<3.13",
    packages=[
        *find_packages(include=["fairseq_ext", "fairseq_ext.*"]),
        *STANDALONE_PACKAGES,
        *(
            f"{name}.{package}"
            for name, folder in STANDALONE_PACKAGES.items()
            for package in find_packages(folder)
        ),
    ],
    package_dir=STANDALONE_PACKAGES,
    package_data={"fairseq_ext": ["py.typed"]},
    include_package_data=False,
    install_requires=[
        "cloudpickle",
        "filelock>=3.30",
        "numpy",
        "pyarrow>=18",
        "python-xz>=0.5",
        "pyyaml",
        "regex",
        "sentencepiece",
        "torch>=2.6",  # Earlier ones run any code that a checkpoint holds.
        "tqdm",
        "typing_extensions>=4.5",
        "xopen>=2.1",
        "xxhash>=3.2",
    ],
    extras_require={
        # fairseq is an extra, not a requirement: it needs omegaconf 2.0, whose
        # metadata pip 24.1 and later reject, so requiring it would make this package
        # uninstallable there. `fairseq-ext setup` installs it under any pip.
        "fairseq": ["fairseq>=0.12.2"],
        "plot": PLOT,
        "images": IMAGES,
        "audio": AUDIO,
        "tokenizers": TOKENIZERS,
        "bpe": BPE,
        "moses": MOSES,
        "test": [
            "ctranslate2",
            "datasets",
            "fairscale",
            "hypothesis",
            "psutil",
            "pytest",
            "pytest-xdist",
            *PLOT,
            *IMAGES,
            *AUDIO,
            *TOKENIZERS,
            *BPE,
            *MOSES,
        ],
        # Pinned, so that a new release of a checker cannot fail an unchanged tree.
        "dev": ["mypy==2.5.0", "ruff==0.17.8", "types-PyYAML", "types-tqdm"],
        "benchmark": ["datasets", "grain", "psutil"],
    },
    entry_points={"console_scripts": ["fairseq-ext = _fairseq_ext_launcher.main:main"]},
    cmdclass={"build_py": BuildWithStartUpFile},
)
