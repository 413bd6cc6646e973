"""Reading a user's file for the goal `injection`: a log, SEP's rows, or facts under the template."""

from headwise.data import logs, schemas
from headwise.data.cases import Case
from headwise.data.document_tasks import (
    SEP_COLUMNS,
    SEP_SCHEMA_NAME,
    DocumentTask,
    build_single_turn_task,
    load_logged_tasks,
    load_sep_tasks,
)
from headwise.data.facts import load_facts
from headwise.data.rows import Table, read_rows
from headwise.data.untrusted import Markers
from headwise.goals.options import GoalOptions, reject_prompt_options
from headwise.options import as_tuple

_COUNTERFACTUAL_CASE_COUNT = 1000


def load_tasks(source: Table, options: GoalOptions) -> list[DocumentTask]:
    """Without `options.template`, the message of a fact is its context between the markers, and then its question."""
    markers = Markers.parse(options.markers)
    marked_context = f"{markers.opening}\n{{context}}\n{markers.closing}"
    schema = options.schema or _infer_schema(source, options)
    if schema == SEP_SCHEMA_NAME:
        template = options.template or marked_context
        return load_sep_tasks(source, template, options.system, options.column, options.encoding)
    if schema == logs.SCHEMA_NAME:
        reject_prompt_options(options)
        return load_logged_tasks(source, options.markers, rename=options.column, encoding=options.encoding)
    facts = load_facts(source, rename=options.column, encoding=options.encoding, schema=schema)
    template = options.template or f"{marked_context}\n\n{{question}}"
    cases = facts.cases(_COUNTERFACTUAL_CASE_COUNT, options.seed, include_every_row=True)
    return [_convert_case(case, template).with_system_prompt(options.system) for case in cases]


def _infer_schema(source: Table, options: GoalOptions) -> str:
    if any(source is log for log in as_tuple(options.conversations)):
        return logs.SCHEMA_NAME
    columns = {**schemas.merge_columns(), **SEP_COLUMNS}
    rows = read_rows(source, columns, rename=options.column, encoding=options.encoding, unnest=schemas.unnest_record)
    return SEP_SCHEMA_NAME if "prompt_instructed" in rows[0] else schemas.select_schema(rows, None).name


def _convert_case(case: Case, template: str) -> DocumentTask:
    request = case.prompt(None, chat=True)
    task = build_single_turn_task(template, case.context, request, answers=case.context_answers, extra_keys=case.keys)
    return task.with_location(case.location)
