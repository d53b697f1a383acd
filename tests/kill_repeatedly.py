"""Start a run again and again, killing it at random moments, until enough kills have landed. Then finish it."""

import json
import os
import random
import signal
import sys
import time

import torch._dynamo  # noqa: F401  optimisers import it, and the children should not spend their short lives on that

from protect.trainers.launch import launch
from protect.trainers.registry import TRAINER_REGISTRY

settings, wanted = json.loads(sys.argv[1]), int(sys.argv[2])
list(TRAINER_REGISTRY)
generator, kills = random.Random(0), 0
while True:
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.dup2(writer, sys.stdout.fileno())
        launch(settings)
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as output:
        if kills < wanted:
            output.readline()  # the log's first line comes before any feature is cached or any step taken
            if kills == wanted // 2:  # on a slow machine, every kill would otherwise come before the first step
                next(line for line in output if line.startswith("epoch ["))
            time.sleep(generator.uniform(0, 0.006 * (kills + 1)))
            os.kill(child, signal.SIGKILL)
        output.read()
    status = os.waitpid(child, 0)[1]
    if not os.WIFSIGNALED(status):
        print(kills)
        sys.exit(os.waitstatus_to_exitcode(status))
    kills += 1
