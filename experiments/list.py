"""Lists the scenarios, suites, tasks, factors, schedules, agents, filters and detectors."""

from absl import flags

from nsbench.experiments.cli import binary

_TASK = flags.DEFINE_string("task", None, "Shows only this task, with its factors and parts.")
_MARKDOWN = flags.DEFINE_boolean("markdown", False, "Prints the page docs/catalogue.md.")
_API = flags.DEFINE_boolean("api", False, "Prints the page docs/api.md.")


def main() -> None:
    from nsbench.experiments.cli import api_reference, catalog

    if _TASK.value is not None:
        print(catalog.format_text(catalog.build_task_section(_TASK.value)))
    elif _API.value:
        print(api_reference.build_page())
    elif _MARKDOWN.value:
        print(catalog.build_page())
    else:
        print("\n\n".join(map(catalog.format_text, catalog.list_sections(load_brax=False))))


if __name__ == "__main__":
    binary.run_command(main)
