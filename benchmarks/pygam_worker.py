"""Fit pyGAM on request, in its own environment, with the protocol of mgcv_worker.R."""

import contextlib
import sys
import time

import numpy as np
from pygam import LinearGAM

for request in sys.stdin:
    _, train_path, test_path, result_path = request.rstrip("\n").split("\t")
    train, test = (np.loadtxt(path, delimiter=",", skiprows=1) for path in (train_path, test_path))
    start = time.process_time()
    with contextlib.redirect_stdout(sys.stderr):
        model = LinearGAM().gridsearch(train[:, :-1], train[:, -1], progress=False)
    seconds = time.process_time() - start
    with open(result_path, "w") as result:
        print(seconds, "", "", " ".join(map(str, model.predict(test))), sep="\n", file=result)
    print("done", flush=True)
