"""A client that takes a noisy step towards its goal, and logs each round that it trains."""

from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedjax_unlearn.bridge import flower

app = ClientApp(mods=[flower.mod])


@app.train()
def train(message, context):
    node, config = context.node_config, message.content["config"]
    (w,) = message.content["arrays"].to_numpy_ndarrays()
    noise = config.get("noise", 0.01) * np.random.normal(size=3)  # noqa: NPY002
    trained = np.float32(w + config["lr"] * (node["goal"] - w + noise))
    if "log" in node:
        with Path(node["log"]).open("a") as log:
            print(node["name"], config["server-round"], file=log)
    content = {
        "arrays": ArrayRecord([trained]),
        "metrics": MetricRecord({"num-examples": node["size"]}),
    }
    return Message(RecordDict(content), reply_to=message)
