"""A `ServerApp` that serves any request, and then trains up to its last round."""

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from fedjax_unlearn.bridge import flower

from . import task

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    fed_avg = FedAvg(fraction_evaluate=0, min_train_nodes=10, min_available_nodes=10)
    strategy = flower.Recording(fed_avg, str(config["folder"]))
    if config["leaver"] and config["leaver"] not in strategy.recorder.forgotten:
        strategy.forget(grid, [config["leaver"]])
    rounds = int(config["num-server-rounds"]) - strategy.recorder.rounds
    strategy.start(grid, ArrayRecord(task.new_model().state_dict()), num_rounds=rounds)
