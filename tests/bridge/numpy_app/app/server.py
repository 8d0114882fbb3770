"""A server that serves any request, and then trains up to a round."""

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from fedjax_unlearn.bridge import flower

app = ServerApp()


@app.main()
def main(grid, context):
    config = context.run_config
    fed_avg = FedAvg(fraction_evaluate=0, min_train_nodes=3, min_available_nodes=3)
    strategy = flower.Recording(fed_avg, config["folder"])
    if config["leaver"]:
        strategy.forget(grid, [config["leaver"]], rounds=4)
    rounds, arrays = config["rounds"] - strategy.recorder.rounds, ArrayRecord([np.zeros(3, "f4")])
    strategy.start(grid, arrays, rounds, train_config=ConfigRecord({"lr": 0.1}))
