"""Builds Horovod's last release against the installed TensorFlow, which `pip install horovod` cannot."""

import dataclasses
import hashlib
import importlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from subprocess import PIPE, STDOUT

from tfpar.cluster import cache, cores
from tfpar.cluster.launcher.probe import installed_version
from tfpar.errors import SetupError

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
_OPS = "horovod/tensorflow/mpi_ops.cc"
_QUEUE = "horovod/common/tensor_queue"
# File, pattern and replacement. The XLA ops no longer compile, and tfpar keeps collectives out of XLA.
# Without debug symbols the build is quicker and the library a fraction of the size.
_EDITS = (
    ("horovod/tensorflow/CMakeLists.txt", r".*xla_mpi_ops\.cc.*\n", ""),
    ("setup.py", "'RelWithDebInfo'", "'Release'"),
)
# Horovod's thread looks for requests once in each cycle. A short cycle takes a tenth of a core, and a long one delays
# each collective. With HOROVOD_IDLE_MS, a request wakes the thread instead, and it sleeps that long without one.
_WAKING_EDITS = (
    (f"{_QUEUE}.h", "#include <mutex>", "#include <condition_variable>\n#include <mutex>"),
    (
        f"{_QUEUE}.h",
        "protected:\n",
        "  void AwaitRequest(std::chrono::milliseconds longest) {\n"
        "    std::unique_lock<std::mutex> lock(mutex_);\n"
        "    requested_.wait_for(lock, longest, [this] { return !tensor_table_.empty(); });\n"
        "  }\n"
        "protected:\n"
        "  std::condition_variable requested_;\n",
    ),
    (f"{_QUEUE}.cc", r"tensor_table_\.emplace\(.*\n", r"\g<0>  requested_.notify_one();\n"),
    (
        "horovod/common/operations.cc",
        r"if \(sleep_duration > ",
        'if (static const int idle = GetIntEnvOrDefault("HOROVOD_IDLE_MS", 0); idle > 0) {\n'
        "    state.process_set_table.Get(0).tensor_queue.AwaitRequest(std::chrono::milliseconds(idle));\n"
        r"  } else \g<0>",
    ),
)
# TensorFlow no longer exports AsGpuStreamValue, without which the library does not load.
# The join op would have only a GPU kernel, and a job on the CPU recovers from errors with it.
# Horovod's old copy of CMake's FindCUDAToolkit does not find the headers in a conda environment.
_NCCL_EDITS = (
    ("CMakeLists.txt", r'\s*"\$\{PROJECT_SOURCE_DIR\}/cmake/upstream/?"', ""),
    (
        _OPS,
        r"(?s)// Forward declaration of AsGpuStreamValue.*?#endif // TENSORFLOW_VERSION >= 2011000000\n",
        '#include "xla/stream_executor/stream.h"\n'
        "static GpuStreamHandle HandleOf(stream_executor::Stream* stream) {\n"
        "  return static_cast<GpuStreamHandle>(stream->platform_specific_handle().stream);\n"
        "}\n",
    ),
    (_OPS, r"stream_executor::gpu::AsGpuStreamValue", "HandleOf"),
    (_OPS, r'(?s)#else\n(REGISTER_KERNEL_BUILDER\(Name\("HorovodJoin"\).*?)#endif\n', r"#endif\n\1"),
)

Say = Callable[[str], None]


@dataclasses.dataclass(frozen=True)
class Nccl:
    cuda_home: str  # the folder above bin/nvcc
    home: str  # the folder above include/nccl.h


@dataclasses.dataclass(frozen=True)
class Target:
    """Everything that a build depends on."""

    tensorflow: str
    python: str
    mpi: str | None  # the compiler wrapper's path
    nccl: Nccl | None

    @classmethod
    def here(cls) -> "Target":
        mpi = None if os.environ.get("HOROVOD_WITHOUT_MPI") == "1" else shutil.which("mpicxx")
        python = f"{sys.implementation.cache_tag}-{sysconfig.get_platform()}"
        return cls(tensorflow_version(), python, mpi and os.path.realpath(mpi), _find_nccl())

    @property
    def label(self) -> str:
        """The wheel's local version, by which an installed Horovod is recognised."""
        digest = hashlib.sha256(repr((self, self.edits)).encode()).hexdigest()[:8]
        return f"tf{re.sub('[^0-9a-z]+', '.', self.tensorflow)}.h{digest}"

    @property
    def edits(self) -> tuple[tuple[str, str, str], ...]:
        return _EDITS + _WAKING_EDITS + _NCCL_EDITS * bool(self.nccl)

    @property
    def transports(self) -> str:
        return ", ".join(["Gloo"] + ["MPI"] * bool(self.mpi) + ["NCCL"] * bool(self.nccl))

    def build_settings(self) -> dict[str, str]:
        mpi = "WITH_MPI" if self.mpi else "WITHOUT_MPI"
        switches = "WITH_TENSORFLOW", "WITHOUT_PYTORCH", "WITHOUT_MXNET", "WITH_GLOO", mpi
        settings = {f"HOROVOD_{switch}": "1" for switch in switches}
        settings["HOROVOD_LOCAL_VERSION"] = self.label
        settings["CMAKE_POLICY_VERSION_MINIMUM"] = "3.5"  # for CMake 4
        if self.nccl:
            settings |= {
                "HOROVOD_GPU_OPERATIONS": "NCCL",
                "HOROVOD_CUDA_HOME": self.nccl.cuda_home,
                "HOROVOD_NCCL_HOME": self.nccl.home,
                "HOROVOD_NCCL_LINK": "SHARED",
                # Horovod asks the first nvcc on PATH which GPUs to compile for, whichever compiles.
                "PATH": os.pathsep.join([str(Path(self.nccl.cuda_home, "bin")), os.environ.get("PATH", os.defpath)]),
            }
        return settings


def tensorflow_version() -> str:
    for package in "tensorflow", "tensorflow-cpu", "tf-nightly":
        if version := installed_version(package):
            return version
    raise SetupError("TensorFlow is not installed. Run `pip install tensorflow` first.")


def install(rebuild: bool, say: Say) -> None:
    target = Target.here()
    described = f"Horovod {VERSION} for TensorFlow {target.tensorflow}, with {target.transports}"
    if not rebuild and installed_version("horovod") == f"{VERSION}+{target.label}":
        say(f"{described}, is installed already")
        return
    folder = cache.folder("horovod") / target.label
    wheel = None if rebuild else next(folder.glob("*.whl"), None)
    say(f"{'Installing the cached' if wheel else 'Building'} {described}")
    wheel = wheel or _build(target, folder, say)
    _pip(["install", "--force-reinstall", "--no-deps", str(wheel)], "Horovod could not be installed")
    _pip(["install", str(wheel)], "Horovod's dependencies could not be installed")
    importlib.invalidate_caches()


def require_import() -> None:
    """Raises the real cause if Horovod does not load, which horovodrun reports as a build without Gloo."""
    attempt = subprocess.run([sys.executable, "-c", "import horovod.tensorflow"], capture_output=True, text=True)
    if attempt.returncode:
        nccl, cause = _find_nccl(), attempt.stderr.strip().rpartition("\n")[2]
        remedy = nccl and f"NCCL may need the libraries beside it: put {nccl.home}/lib in LD_LIBRARY_PATH"
        raise SetupError(f"Horovod is installed, but does not load: {cause}. {remedy or 'Try --rebuild'}.")


def download(folder: Path) -> Path:
    """Fetches the source release from pip's index. pip checks its checksum before it runs any of it."""
    requirement = folder / "requirement.txt"
    requirement.write_text(f"horovod=={VERSION} --hash=sha256:{SHA256}\n")
    options = ["--no-deps", "--no-binary=horovod", "--no-build-isolation", "--require-hashes"]
    failure = "Horovod's source could not be downloaded and verified; check the network and pip's index settings"
    _pip(["download", *options, "-r", str(requirement), "-d", str(folder)], failure)
    return folder / f"horovod-{VERSION}.tar.gz"


def _build(target: Target, folder: Path, say: Say) -> Path:
    _require_tools()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="build-", dir=folder) as scratch:
        say("Downloading the source release")
        with tarfile.open(download(Path(scratch))) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4 on
            archive.extractall(scratch)
        source = Path(scratch, f"horovod-{VERSION}")
        for name, pattern, replacement in target.edits:
            (source / name).write_text(re.sub(pattern, replacement, (source / name).read_text()))
        say("Compiling, which takes a few minutes")
        settings = {"MAKEFLAGS": f"-j{min(cores.available(), 8)}"} | dict(os.environ) | target.build_settings()
        arguments = ["wheel", "-v", "--no-deps", "--no-build-isolation", "-w", scratch, str(source)]
        _pip(arguments, "Horovod did not compile", settings, folder / "build.log", say)
        wheel = next(Path(scratch).glob("*.whl"))
        return Path(shutil.move(wheel, folder / wheel.name))


def _require_tools() -> None:
    tools = {
        "a C++ compiler (g++)": [os.environ.get("CXX", "c++").split()[0], "g++", "clang++"],
        "CMake": [os.environ.get("HOROVOD_CMAKE", "cmake")],
        "make": ["make"],
    }
    if missing := [name for name, programs in tools.items() if not any(map(shutil.which, programs))]:
        raise SetupError(
            f"Building Horovod needs {' and '.join(missing)}, not found on PATH. On Debian or Ubuntu: "
            "sudo apt-get install g++ cmake make. The multiworker backend needs no build."
        )


def _find_nccl() -> Nccl | None:
    on_path = shutil.which("nvcc")
    named = os.environ.get("HOROVOD_CUDA_HOME") or os.environ.get("CUDA_HOME")
    cuda = _first_with("bin/nvcc", named, on_path and str(Path(on_path).parents[1]), "/usr/local/cuda")
    wanted = os.environ.get("HOROVOD_NCCL_HOME")
    home = _first_with("include/nccl.h", *([wanted] if wanted else [cuda, "/usr/local/cuda", "/usr/local", "/usr"]))
    if wanted and not (cuda and home):
        lack = f"{wanted} has no include/nccl.h" if cuda else "there is no nvcc. Set HOROVOD_CUDA_HOME"
        raise SetupError(f"HOROVOD_NCCL_HOME asks for a build with NCCL, but {lack}. Unset it to build without.")
    return Nccl(cuda, home) if cuda and home else None


def _first_with(file: str, *folders: str | None) -> str | None:
    return next((folder for folder in folders if folder and Path(folder, file).exists()), None)


def _pip(
    arguments: list[str],
    failure: str,
    environment: Mapping[str, str] | None = None,
    log: Path | None = None,
    say: Say = lambda _: None,
) -> None:
    if importlib.util.find_spec("pip") is None:
        raise SetupError("This environment has no pip, which the build uses. Run `python -m ensurepip`.")
    lines, shown = [], 0
    command = [sys.executable, "-m", "pip", *arguments]
    with subprocess.Popen(command, env=environment, stdout=PIPE, stderr=STDOUT, text=True, errors="replace") as pip:
        for line in pip.stdout or ():
            lines.append(line)
            if (progress := re.match(r"\s*\[ *(\d+)%\]", line)) and int(progress[1]) >= shown + 10:
                shown = int(progress[1]) // 10 * 10
                say(f"  {shown}%")
    if log:
        log.write_text("".join(lines))
    if pip.returncode:
        errors = [line for line in lines if re.search(r"error[: ]", line, re.IGNORECASE)] if log else []
        where = f"The whole log is {log}" if log else ""
        raise SetupError(f"{failure}.\n{''.join(errors[:8] or lines[-12:])}{where}")
