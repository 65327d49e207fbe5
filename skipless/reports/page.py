"""`report.html`: one page that needs nothing else."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from skipless.reports import charts
from skipless.reports.headline import key_figures, measured_on, memory_kind
from skipless.reports.optimization import candidate_table
from skipless.reports.schema import Report
from skipless.reports.tables import cost_table, npu_table, utilisation_table


def page(report: Report) -> bytes:
    training = report.get("training", {})
    wanted = {
        charts.memory: True,
        charts.sweep: memory_kind(report) == "SRAM" and "optimization" not in report,
        charts.frontier: "optimization" in report,
        charts.graphs: True,
        charts.training: training.get("curves"),
        charts.candidates: training.get("candidates"),
    }
    environment = Environment(loader=PackageLoader("skipless.reports", ""), autoescape=True, undefined=StrictUndefined)
    return (
        environment.get_template("page.html")
        .render(
            report=report,
            figures=key_figures(report),
            measured_on=measured_on(report),
            costs=cost_table(report),
            npu=npu_table(report) if "npu" in report else None,
            candidates=candidate_table(report) if "optimization" in report else None,
            utilisation={
                title: utilisation_table(layers)
                for name, title in report["titles"].items()
                if (layers := report[name].get("utilisation"))
            },
            charts={draw.__name__: charts.svg(draw, report) for draw, shown in wanted.items() if shown},
        )
        .encode(errors="replace")
    )
