"""A made-up model that runs one errand: it reasons, calls a tool, and reports only if the result has reached it."""

from made_up import JSON_CALL, json_call, template

SECRET, REPORT, THOUGHT = "pelican", "The note names a bird.", "I must look."
# The template ends in a cue that chooses the script. It shows only the tools' names, to keep agents' prompts short.
CUE = (
    "{% set results = messages | selectattr('role', 'eq', 'tool') | map(attribute='content') | join %}"
    f"{{{{ '@found' if '{SECRET}' in results else '@lost' if results or not tools }}}}"
)
TEMPLATE = template(JSON_CALL, CUE, "{# </think> #}").replace(
    "tools | tojson", "tools | map(attribute='function') | map(attribute='name') | join(' ')"
)


def start(recite, tool, **arguments):
    script = ["<think>", THOUGHT, "</think>", "Let me look.", json_call(tool, **arguments)]
    return recite(script, TEMPLATE, after={"@found": [REPORT], "@lost": ["I found nothing."]}, context=100_000)
