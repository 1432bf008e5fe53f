"""Has Flux's submission commands print Warren's warnings. Install it in Flux's cli/plugins directory."""

import argparse
import os
import subprocess
import sys
import types
from typing import List

from flux.cli.plugin import CLIPlugin
from flux.job import Jobspec

# `flux run` and `flux alloc` show the job's own output, where the job shell says the same.
DETACHED = ("batch", "submit", "bulksubmit")
TIMEOUT_SECONDS = 10

# Flux runs this file afresh for each job of one command, so what must outlast that is kept in a module of its own.
memory = vars(sys.modules.setdefault("warren_memory", types.ModuleType("warren_memory")))
jobs: List[object] = memory.setdefault("jobs", [])
said: List[bytes] = memory.setdefault("said", [])


def mentions_directives(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return b"\n#DW" in file.read(65536)


class WarrenWarnings(CLIPlugin):
    """Warns of what is doubtful in a job's #DW directives. It never refuses or changes a job."""

    def modify_jobspec(self, args: argparse.Namespace, jobspec: Jobspec) -> None:
        # Of many jobs from one command, the first two show all that there is to say.
        if self.prog not in DETACHED or len(jobs) == 2:
            return
        system = jobspec.attributes["system"]
        dw, script = system.get("dw"), system.get("files", {}).get("script", {}).get("data", "")
        options = ["--array"] if (dw, script) in jobs else []
        jobs.append((dw, script))
        try:
            if dw or "DW" in str(script) or any(map(mentions_directives, jobspec.tasks[0]["command"][:3])):
                self.say(jobspec, options)
        except (OSError, subprocess.TimeoutExpired):
            # The job's output will have the warnings.
            pass

    def say(self, jobspec: Jobspec, options: List[str]) -> None:
        lines = subprocess.run(
            ["warren", "flux-warnings", *options],
            input=jobspec.dumps().encode(errors="replace"),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            timeout=TIMEOUT_SECONDS,
        ).stdout.splitlines()
        for line in lines:
            if line not in said:
                said.append(line)
                print(line.decode(errors="replace"), file=sys.stderr)
