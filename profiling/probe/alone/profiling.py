"""With this folder on PYTHONPATH, another environment can import `profiling`.

Naming the package's parent there instead would also put the libraries installed beside it, such
as one engine's transformers, ahead of that environment's own.
"""

from pathlib import Path

__path__ = [str(Path(__file__).parents[2])]
