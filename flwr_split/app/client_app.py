"""The built-in ClientApp."""

from typing import cast

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from flwr_split.app import loops, scoring
from flwr_split.app.node import Node
from flwr_split.app.saved import recipe
from flwr_split.app.task import TASK, Task, build_model
from flwr_split.client import attach, split_mod
from flwr_split.client.calling import current_attachment, label_saved_model
from flwr_split.client.mod import discreetly
from flwr_split.client.site import is_real
from flwr_split.errors import one_line
from flwr_split.hardware import keep_freed_memory
from flwr_split.messages import Failure

app = ClientApp(mods=[split_mod])


@app.query()
def describe(msg: Message, context: Context) -> Message:
    """Tell the server the form of this node's data or, if given the agreed form, try that."""
    try:
        node = Node(context)
        node.check_rules()
        task = node.describe(_task_in(msg) if msg.content else None)
        content = RecordDict({"config": ConfigRecord({TASK: task.model_dump_json()})})
    except Exception as error:
        content = Failure(discreetly(error) if is_real(context) else one_line(error)).write(
            RecordDict()
        )
    return Message(content, reply_to=msg)


@app.train()
def train(msg: Message, context: Context) -> Message:
    """Take one turn."""
    keep_freed_memory()
    node, task = Node(context), _task_in(msg)
    samples = node.samples(task, held_out=False)
    model = attach(build_model(node.config, task), msg).to(node.device)
    terms = current_attachment().terms
    as_cut = node.config.model_copy(update={"cut": terms.cut or "", "tail": terms.tail or ""})
    label_saved_model(recipe(as_cut, task))
    metrics = loops.train(model, samples, node.config, task, _round_of(msg))
    arrays = ArrayRecord(model.state_dict())
    return Message(
        RecordDict({"arrays": arrays, "metrics": MetricRecord({**metrics})}), reply_to=msg
    )


@app.evaluate()
def evaluate(msg: Message, context: Context) -> Message:
    """Evaluate the round's model on this node's held-out data."""
    node, task = Node(context), _task_in(msg)
    samples = node.samples(task, held_out=True)
    model = attach(build_model(node.config, task), msg).to(node.device)
    metrics = scoring.evaluate(model.eval(), samples, node.config, task, _round_of(msg))
    return Message(RecordDict({"metrics": MetricRecord({**metrics})}), reply_to=msg)


def _round_of(msg: Message) -> int:
    return cast(int, msg.content["config"]["server-round"])


def _task_in(msg: Message) -> Task:
    return Task.model_validate_json(cast(str, msg.content["config"][TASK]))
