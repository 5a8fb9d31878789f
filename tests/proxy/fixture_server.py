"""A server of both eras with what the conformance suite asks for: `fixture_server.py [PORT]`.

With LEGACY_ONLY set it refuses the modern era. With TOKEN set, HTTP needs that bearer token.
"""

import json
import os
import sys
import warnings

import anyio
from mcp import MCPError, types
from mcp.server import NotificationOptions, Server
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared.message import ServerMessageMetadata
from mcp.shared.subscriptions import PromptsListChanged, ResourceUpdated, ToolsListChanged, event_to_notification

warnings.simplefilter("ignore")
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
IMAGE = {"type": "image", "data": PNG, "mimeType": "image/png"}
TEXT = {"type": "string"}
ROOTS = {"method": "roots/list", "params": {}}
CAPABILITY = {"elicitation/create": "elicitation", "sampling/createMessage": "sampling", "roots/list": "roots"}
ANSWER = {"elicitation": types.ElicitResult, "sampling": types.CreateMessageResult, "roots": types.ListRootsResult}
bus = InMemorySubscriptionBus()


def words(text):
    return {"type": "text", "text": text}


def embedded(uri):
    return {"type": "resource", "resource": {"uri": uri, "mimeType": "text/plain", "text": "Embedded."}}


def form(**properties):
    schema = {"type": "object", "properties": properties}
    return {"method": "elicitation/create", "params": {"message": "Please say.", "requestedSchema": schema}}


def options(*values):
    return [{"const": value, "title": value.title()} for value in values]


SAMPLE = {
    "method": "sampling/createMessage",
    "params": {"messages": [{"role": "user", "content": words("What is the capital of France?")}], "maxTokens": 100},
}
NAME, CONFIRM = form(name=TEXT), form(ok={"type": "boolean"})
DEFAULTS = form(
    name={**TEXT, "default": "John Doe"},
    age={"type": "integer", "default": 30},
    score={"type": "number", "default": 95.5},
    status={**TEXT, "enum": ["active", "inactive", "pending"], "default": "active"},
    verified={"type": "boolean", "default": True},
)
CHOICES = ["option1", "option2", "option3"]
ENUMS = form(
    untitledSingle={**TEXT, "enum": CHOICES},
    titledSingle={**TEXT, "oneOf": options("value1", "value2")},
    legacyEnum={**TEXT, "enum": ["opt1", "opt2"], "enumNames": ["One", "Two"]},
    untitledMulti={"type": "array", "items": {**TEXT, "enum": CHOICES}},
    titledMulti={"type": "array", "items": {"anyOf": options("value1", "value2")}},
)
# Each tool's rounds of questions.
ASKING = {
    "test_sampling": [{"sample": SAMPLE}],
    "test_missing_capability": [{"sample": SAMPLE}],
    "test_elicitation": [{"user": form(username=TEXT, email=TEXT)}],
    "test_streaming_elicitation": [{"user": NAME}],
    "test_elicitation_sep1034_defaults": [{"user": DEFAULTS}],
    "test_elicitation_sep1330_enums": [{"user": ENUMS}],
    "test_input_required_result_elicitation": [{"user_name": NAME}],
    "test_input_required_result_sampling": [{"capital_question": SAMPLE}],
    "test_input_required_result_list_roots": [{"client_roots": ROOTS}],
    "test_input_required_result_request_state": [{"confirm": CONFIRM}],
    "test_input_required_result_tampered_state": [{"confirm": CONFIRM}],
    "test_input_required_result_multiple_inputs": [{"user_name": NAME, "greeting": SAMPLE, "client_roots": ROOTS}],
    "test_input_required_result_multi_round": [{"step1": NAME}, {"step2": form(color=TEXT)}],
    "test_input_required_result_capabilities": [{"user_name": NAME, "greeting": SAMPLE}],
}
CONTENT = {
    "test_simple_text": [words("This is a simple text response for testing.")],
    "test_image_content": [IMAGE],
    "test_audio_content": [{"type": "audio", "data": "UklGRg==", "mimeType": "audio/wav"}],
    "test_embedded_resource": [embedded("test://embedded-resource")],
    "test_multiple_content_types": [words("Several:"), IMAGE, embedded("test://mixed-content-resource")],
}
EVENTS = {
    "test_trigger_tool_change": ToolsListChanged(),
    "test_trigger_prompt_change": PromptsListChanged(),
    "touch": ResourceUpdated(uri="test://watched-resource"),
}
OTHERS = ["test_error_handling", "test_tool_with_logging", "test_logging_tool", "test_tool_with_progress"]
SCHEMAS = {
    "test_custom_headers": {"type": "object", "properties": {"region": {**TEXT, "x-mcp-header": "Region"}}},
    "json_schema_2020_12_tool": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "$defs": {"address": {"$anchor": "addressDef", "type": "object", "properties": {"city": TEXT}}},
        "properties": {"name": TEXT, "address": {"$ref": "#/$defs/address"}},
        "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
        "if": {"properties": {"contactMethod": {"const": "phone"}}, "required": ["contactMethod"]},
        "then": {"required": ["phone"]},
        "else": {"required": ["email"]},
        "additionalProperties": False,
    },
}
PROMPTS = {
    "test_simple_prompt": lambda _: [words("A simple prompt.")],
    "test_prompt_with_arguments": lambda given: [words(f"arg1='{given['arg1']}', arg2='{given['arg2']}'")],
    "test_prompt_with_embedded_resource": lambda given: [embedded(given["resourceUri"]), words("Read it.")],
    "test_prompt_with_image": lambda _: [IMAGE, words("Look at it.")],
    "test_input_required_result_prompt": lambda _: [words("With context.")],
}
RESOURCES = {
    "test://static-text": {"mimeType": "text/plain", "text": "This is the content of the static text resource."},
    "test://static-binary": {"mimeType": "image/png", "blob": PNG},
    "test://watched-resource": {"mimeType": "text/plain", "text": "Watched."},
}


def is_modern(context):
    return context.protocol_version >= "2026"


def can_answer(context, question):
    return getattr(context.session.client_capabilities, CAPABILITY[question["method"]], None) is not None


async def ask(context, params, rounds):
    """The last round's answers, or the result that asks for them."""
    if not is_modern(context):
        answers, related = {}, ServerMessageMetadata(related_request_id=context.request_id)
        for key, question in (pair for questions in rounds for pair in questions.items()):
            request = types.server_request_adapter.validate_python(question)
            kind = ANSWER[CAPABILITY[question["method"]]]
            answers[key] = await context.session.send_request(request, kind, metadata=related)
        return answers
    states = [f"round-{number}" for number in range(len(rounds))]
    if (state := params.request_state or states[0]) not in states:
        raise MCPError(code=types.INVALID_PARAMS, message="The request state has been changed.")
    number = states.index(state)
    number += rounds[number].keys() <= (params.input_responses or {}).keys()
    if number == len(rounds):
        return params.input_responses
    return types.InputRequiredResult.model_validate({"inputRequests": rounds[number], "requestState": states[number]})


async def list_tools(*_):
    names = [*CONTENT, *ASKING, *EVENTS, *OTHERS, *SCHEMAS]
    schemas = {name: SCHEMAS.get(name, {"type": "object", "properties": {}}) for name in names}
    hints = types.ToolAnnotations(read_only_hint=True)
    listed = [types.Tool(name=n, description=n, input_schema=one, annotations=hints) for n, one in schemas.items()]
    return types.ListToolsResult(tools=listed)


async def call_tool(context, params):
    name, session = params.name, context.session
    content = CONTENT.get(name, [words("Done.")])
    if rounds := ASKING.get(name):
        if name.endswith("_capabilities"):
            rounds = [{key: question for key, question in rounds[0].items() if can_answer(context, question)}]
        if name == "test_missing_capability" and not can_answer(context, SAMPLE):
            needs = {"requiredCapabilities": {"sampling": {}}}
            raise MCPError(code=types.MISSING_REQUIRED_CLIENT_CAPABILITY, message="It needs sampling.", data=needs)
        answers = await ask(context, params, rounds)
        if not isinstance(answers, dict):
            return answers
        content = [words(f"state-ok: {[one.model_dump(mode='json', exclude_none=True) for one in answers.values()]}")]
    elif event := EVENTS.get(name):
        await (
            bus.publish(event) if is_modern(context) else session.send_notification(event_to_notification(event, {}))
        )
    for done in (0, 50, 100) if "logging" in name or "progress" in name else ():
        if "logging" in name:
            await session.send_log_message("info", f"At {done}", related_request_id=context.request_id)
        await session.report_progress(done, 100)
        await anyio.sleep(0.05)
    return types.CallToolResult.model_validate({"content": content, "isError": name == "test_error_handling"})


async def list_prompts(*_):
    return types.ListPromptsResult(prompts=[types.Prompt(name=name, description=name) for name in PROMPTS])


async def get_prompt(context, params):
    if "input_required" in params.name:
        answers = await ask(context, params, [{"user_context": form(context=TEXT)}])
        if not isinstance(answers, dict):
            return answers
    messages = [{"role": "user", "content": content} for content in PROMPTS[params.name](params.arguments)]
    return types.GetPromptResult.model_validate({"messages": messages})


async def list_resources(*_):
    return types.ListResourcesResult(
        resources=[types.Resource(uri=uri, name=uri, description=uri) for uri in RESOURCES]
    )


async def list_templates(*_):
    template = types.ResourceTemplate(uri_template="test://template/{id}/data", name="template")
    return types.ListResourceTemplatesResult(resource_templates=[template])


async def read_resource(_, params):
    uri = str(params.uri)
    found = {"text": json.dumps({"id": uri.split("/")[3]})} if "//template/" in uri else RESOURCES.get(uri)
    if found is None:
        raise MCPError(code=types.INVALID_PARAMS, message="Resource not found", data={"uri": uri})
    return types.ReadResourceResult.model_validate({"contents": [{"uri": uri, **found}]})


async def complete(_, params):
    return types.CompleteResult(completion=types.Completion(values=[f"{params.ref.name}:{params.argument.value}"]))


async def agree(*_):
    return types.EmptyResult()


server = Server(
    "fixture",
    version="1",
    on_list_tools=list_tools,
    on_call_tool=call_tool,
    on_list_prompts=list_prompts,
    on_get_prompt=get_prompt,
    on_list_resources=list_resources,
    on_list_resource_templates=list_templates,
    on_read_resource=read_resource,
    on_subscribe_resource=agree,
    on_unsubscribe_resource=agree,
    on_set_logging_level=agree,
    on_completion=complete,
    on_subscriptions_listen=ListenHandler(bus),
)


async def serve_stdio():
    from mcp.server.runner import serve_loop

    opening = server.create_initialization_options(NotificationOptions(True, True, True))
    async with stdio_server() as streams:
        if os.environ.get("LEGACY_ONLY"):
            await serve_loop(server, *streams, lifespan_state={}, init_options=opening)
        else:
            await server.run(*streams, opening)


def serve_http(port):
    import uvicorn
    from starlette.responses import Response

    app, token = server.streamable_http_app(), os.environ.get("TOKEN")

    async def checked(scope, receive, send):
        refused = (
            token and scope["type"] == "http" and (b"authorization", f"Bearer {token}".encode()) not in scope["headers"]
        )
        await (Response(status_code=401) if refused else app)(scope, receive, send)

    uvicorn.run(checked, host="127.0.0.1", port=port, log_level="error", timeout_graceful_shutdown=1)


if __name__ == "__main__":
    serve_http(int(sys.argv[1])) if sys.argv[1:] else anyio.run(serve_stdio)
