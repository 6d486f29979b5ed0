"""`dooly worker` whose probe stalls after its first result, until the file $GATE exists.

With "probe" as its first argument, it is that probe. It runs the module $PROBE_MODULE.
"""

import os
import subprocess
import sys
import time

if sys.argv[1] == "probe":
    worker = os.getppid()
    command = [sys.executable, "-m", os.environ["PROBE_MODULE"], *sys.argv[2:]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as probe:
        for number, line in enumerate(probe.stdout):
            while number == 2 and not os.path.exists(os.environ["GATE"]):
                if os.getppid() != worker:
                    probe.terminate()
                    sys.exit(1)
                time.sleep(0.05)
            print(line, end="", flush=True)
    sys.exit(probe.returncode)

import django

from dooly_web.cli import main

django.setup()
from profiling.probe import engines  # noqa: E402

engines.probe_command = lambda _: [sys.executable, "-m", "tests.runner.gated_worker", "probe"]
sys.exit(main())
