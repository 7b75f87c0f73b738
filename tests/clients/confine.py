"""confine.py PROFILE DENIED PROGRAM...: runs a program under a container's seccomp profile.

Calls whose names hold DENIED fail. Any other that the profile lacks kills the program, so that a
fallback cannot hide it.
"""

import json
import os
import sys

import seccomp

profile, denied, *program = sys.argv[1:]
with open(profile) as file:
    names = [name for rule in json.load(file)["syscalls"] for name in rule["names"]]
confinement = seccomp.SyscallFilter(seccomp.KILL_PROCESS)
for name in names:
    confinement.add_rule(seccomp.ERRNO(1) if denied in name else seccomp.ALLOW, name)
confinement.load()
os.execv(program[0], program)
