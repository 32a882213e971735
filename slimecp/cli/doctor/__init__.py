"""`slimecp doctor`: checks that this machine can run a job, and says what to do about each problem."""

import argparse
from collections import Counter
from collections.abc import Iterator

from slimecp.cli.doctor import installation
from slimecp.cli.doctor.finding import Finding
from slimecp.config.device import detect_device


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "slimecp doctor",
        description="Check the installation, the devices and the kernels. Exits 1 if there is a problem.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--gdn-backend", default="auto", choices=("auto", "triton", "torch", "fla"), help="the back end to check"
    )
    args = parser.parse_args(argv)
    counts: Counter[str] = Counter()
    for finding in _findings(args.gdn_backend):
        print(finding, flush=True)
        counts[finding.status] += 1
    print(f"\nProblems: {counts['problem']}. Warnings: {counts['warning']}.")
    return 1 if counts["problem"] else 0


def _findings(backend: str) -> Iterator[Finding]:
    on_gpu = detect_device() == "cuda"
    yield from installation.check_versions()
    yield from installation.check_host()
    yield from installation.check_imports(installation.stack_imports(on_gpu))
    try:
        from slimecp.cli.doctor import devices

        yield from devices.check_devices(on_gpu)
        yield from devices.check_memory_saver()
        yield from devices.check_kernels(backend)
    except Exception as error:  # a broken torch or driver can raise anything
        remedy = f"check that `nvidia-smi` works, or {installation.REINSTALL}" if on_gpu else installation.REINSTALL
        yield Finding("problem", f"The devices could not be checked: {type(error).__name__}: {error}", remedy)
