"""The entry point of the `jaxreg` command."""

import gc
import sys


def main() -> None:
    gc.disable()  # imports create no garbage, and scanning their objects is slow
    try:
        from jaxreg.cli import run
    except ModuleNotFoundError as error:
        sys.exit(f'The jaxreg command needs {error.name}; run pip install "jaxreg[cli]".')
    gc.freeze()
    gc.enable()
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # Windows pipes lack χ²
    sys.exit(run(sys.argv[1:]))


if __name__ == "__main__":
    main()
