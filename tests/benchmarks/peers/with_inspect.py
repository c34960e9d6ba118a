"""The same work as Inspect tasks. `-T rows=FILE` names a workload's rows."""

from inspect_ai import Task, task
from inspect_ai.dataset import json_dataset
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import tool


def repeat(messages, *_):
    # With usage filled in, Inspect loads no tokenizer.
    usage = ModelUsage(input_tokens=50, output_tokens=50, total_tokens=100)
    return ModelOutput.from_content("mockllm", "Echo: " + messages[-1].text).model_copy(
        update={"usage": usage}
    )


@tool
def history():
    async def execute():
        """List the payments."""
        return "[]"

    return execute


@task
def function(rows):
    return Task(
        json_dataset(rows), scorer=includes(), model=get_model("mockllm/model", custom_outputs=repeat)
    )


@task
def tools(rows):
    return Task(json_dataset(rows), solver=[use_tools(history()), generate()], scorer=includes())
