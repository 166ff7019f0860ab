"""Where compiled kernels are kept.

Numba checks only the file that defines a kernel, so it misses edits to a helper or constant elsewhere. The folder is
therefore named by a hash of every source that a kernel can reach.
"""

import hashlib
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

import platformdirs

_PACKAGE = Path(__file__).parent.parent
# Data flows one way, so no kernel imports these.
_WITHOUT_KERNELS = {"analysis", "api", "batch", "catalog", "cli", "diagnosis", "options", "planning", "report"}
_FOLDERS_KEPT = 12


def _sources_digest() -> str:
    digest = hashlib.sha256(os.environ.get("NUMBA_BOUNDSCHECK", "").encode())
    for source in sorted(_PACKAGE.rglob("*.py")):
        if source.relative_to(_PACKAGE).parts[0] not in _WITHOUT_KERNELS:
            digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


@cache
def kernel_folder() -> Path | None:
    """A writable folder for this version of the sources, or None if there is none."""
    root = os.environ.get("MRC_CACHE_DIR") or os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir("mrc")
    folder = Path(root) / f"mrc-kernels-{_sources_digest()}"
    try:
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        # The probe also marks the folder as recently used.
        tempfile.NamedTemporaryFile(dir=folder).close()
        if is_new:
            by_last_use = sorted(folder.parent.glob("mrc-kernels-*"), key=lambda other: other.stat().st_mtime)
            for unused in by_last_use[:-_FOLDERS_KEPT]:
                shutil.rmtree(unused, ignore_errors=True)
    except OSError:
        return None
    return folder
