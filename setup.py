"""Package definition. Exact versions are in requirements.lock."""

import shutil
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

GIN_FOLDERS = [f"pegasus_gin.{path.name}" for path in Path("gin").iterdir() if path.is_dir()]
# We serve Beam's pool of workers, which is private, on a gRPC server of our own.
BEAM = ["apache-beam>=2.78,<2.79", "grpcio"]
# TFDS imports these without requiring them.
TFDS = [
    *BEAM,
    "beautifulsoup4>=4.12",  # For Google Drive's page before a large download.
    "langdetect>=1.0.9",  # For C4.
    "mlcroissant>=1.0.9",  # For the `tfds` command itself.
    "tldextract>=5",  # For C4's news.
]
HF = ["datasets>=4"]
WANDB = ["wandb>=0.32"]
MLFLOW = ["mlflow-skinny>=3.19"]  # The client, without the server.
# Its converter reads a model through the other two, without declaring them.
CTRANSLATE2 = ["ctranslate2>=4.6", "torch", "transformers>=5"]


class BuildWithInstallFiles(build_py):
    """So that an installed copy, like a checkout, has what a pod's workers install from."""

    def run(self) -> None:
        super().run()
        folder = Path(self.build_lib, "pegasus_jax", "install_files")
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("setup.py", "pyproject.toml", "requirements.lock", "README.md", "LICENSE"):
            shutil.copy(name, folder)


setup(
    name="pegasus-jax",
    version="0.3.0",
    description="PEGASUS pre-training and summarization in JAX, Flax and SeqIO",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=[
        *find_packages(include=["pegasus_jax*"]),
        "pegasus_tasks",
        "pegasus_gin",
        *GIN_FOLDERS,
    ],
    # gin/ must never hold an __init__.py: in the checkout it would hide the gin library.
    package_dir={"pegasus_tasks": "tasks", "pegasus_gin": "gin"},
    package_data={"": ["*.c", "*.gin", "*.html", "*.txt", "py.typed"]},
    # A library whose private names we use is capped below its next untested series.
    install_requires=[
        "array-record>=0.8; sys_platform == 'linux'",
        "chardet>=7.8",
        "etils[epath]>=1.15",
        "flax>=0.12.8",
        "fsspec>=2026.1",
        "gcsfs>=2026.1",
        "gin-config>=0.5,<0.6",  # Its file readers and its table of bindings.
        "google-crc32c>=1.5",
        "huggingface-hub>=1",
        "importlib-resources>=6",  # TFDS imports it without declaring it.
        # We use jax._src, jax.experimental and the text of compiled programs. Flax 0.12.12 cannot
        # be imported with JAX 0.12.2.
        "jax>=0.10.2,<0.12.2",
        "jinja2>=3.1",
        "matplotlib>=3.9",
        "nltk>=3.9",
        "numpy>=2",
        "optax>=0.2.9",
        "orbax-checkpoint>=0.12.13,<0.13",  # The names of its temporary folders and commit file.
        "protobuf>=5",
        "psutil>=6",
        "pyarrow>=18",
        "python-calamine>=0.11",
        "regex>=2024.11.6",
        "rich>=13",
        "rouge-score>=0.1.2",
        "sacrebleu>=2.4",
        "safetensors>=0.6",
        "scipy>=1.15",
        "sentencepiece>=0.2.2,!=0.2.3",  # 0.2.3 needs protobuf 7, and Beam holds it at 6.
        "sentencex==1.0.32",  # Another version could change a stored run's examples.
        "seqio>=0.0.20,<0.0.21",  # A vocabulary overrides its private methods.
        "simplemma>=2",
        "stopwordsiso>=0.6",
        "tensorboard>=2.22,<2.23",  # Its record writer and its copies of the event protos.
        "tensorflow>=2.22",
        "tensorflow-datasets>=4.9.10,<4.10",  # Its read-only builder.
        "tensorflow-text>=2.22",
        "text2num>=3.1",
        "tensorstore>=0.1.76",
        "tokenizers>=0.21",
        "tqdm>=4.66",
        "xopen>=2.1",
    ],
    extras_require={
        "tpu": ["jax[tpu]"],
        "gpu": ["jax[cuda13]"],
        # The TPU compiler, for `plan`. It is built for this platform only.
        "plan": ["jax[tpu]; sys_platform == 'linux' and platform_machine == 'x86_64'"],
        "beam": BEAM,
        "dataflow": [*BEAM, "apache-beam[gcp]"],
        "tfds": TFDS,
        "hf": HF,
        "wandb": WANDB,
        "mlflow": MLFLOW,
        "ctranslate2": CTRANSLATE2,
        "bench": ["ctranslate2>=4.6"],
        "dev": [
            *TFDS,
            *HF,
            *WANDB,
            *MLFLOW,
            *CTRANSLATE2,
            "bert-score",  # For an example.
            "cryptography",
            "import-linter",
            "ipykernel",  # For the notebook.
            "mypy",
            "nbformat",
            "openpyxl",  # With pandas, it writes files as users do.
            "packaging",
            "pandas",
            "peft",
            "pytest",
            "pytest-xdist",
            "ruff",
            "torch==2.13.0",  # With Transformers, the peer in parity tests and benchmarks.
        ],
    },
    cmdclass={"build_py": BuildWithInstallFiles},
    entry_points={"console_scripts": ["pegasus-jax = pegasus_jax.cli.main:run"]},
)
