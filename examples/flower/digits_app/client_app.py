"""An ordinary `ClientApp`, with one mod added."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedjax_unlearn.bridge import flower

from . import task

app = ClientApp(mods=[flower.mod])


@app.train()
def train(message: Message, context: Context) -> Message:
    model = task.new_model()
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    count = task.train(model, str(context.node_config["data"]))
    arrays, metrics = ArrayRecord(model.state_dict()), MetricRecord({"num-examples": count})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)
