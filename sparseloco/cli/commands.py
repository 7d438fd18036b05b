"""The commands and their arguments."""

import json
import logging
import re
import shlex
import sys
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from sparseloco.errors import InputError, SparseLocoError, printable
from sparseloco.node.options import Hardware, Precision
from sparseloco.tasks import Stopped, run

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
data_app = typer.Typer(help="Work with training data.", rich_markup_mode=None)
app.add_typer(data_app, name="data")

RunDir = Annotated[Path, Argument(metavar="DIR", help="The run folder.")]
Target = Annotated[str, Argument(metavar="DIR|INVITE", help="A run folder, or an invite to a running coordinator.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]
RoundCount = Annotated[int | None, Option(min=1, metavar="N", help="How many rounds to train.")]
_TOKENIZERS = "bytes, bpe-N (N tokens fitted to the text), or a Hugging Face name or folder."


def _show_version(asked: bool) -> None:
    if asked:
        print(f"sparseloco {version('sparseloco')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, Option("--version", callback=_show_version, is_eager=True, help="Print the version.")] = False,
) -> None:
    """Train one language model together over ordinary internet links."""


@app.command()
def demo(
    nodes: Annotated[int, Option(min=1, max=16, metavar="N", help="How many nodes to start.")] = 2,
    rounds: RoundCount = None,
    data: Annotated[Path | None, Option(help="Your own text, in place of Python's standard library.")] = None,
    folder: Annotated[Path | None, Option("--dir", help="Keep the run in this new folder.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run a whole network on this machine."""
    from sparseloco.cli.demo import run_demo
    from sparseloco.cli.demo_report import print_report

    report = run(run_demo(nodes, rounds, data, folder))
    print_report(report, sys.stderr if as_json else sys.stdout)
    if as_json:
        print(json.dumps(asdict(report)))
    if len(set(report.fingerprints)) > 1:
        raise SparseLocoError("the processes ended with different weights")


@app.command()
def init(
    folder: RunDir,
    data: Annotated[list[Path], Option(help="Text files or folders, or one prepared folder. May be repeated.")],
    preset: Annotated[str, Option(metavar="NAME", help="tiny or paper-512m.")] = "tiny",
    rounds: RoundCount = None,
    store: Annotated[str | None, Option(metavar="s3://BUCKET/PREFIX", help="In place of a folder in DIR.")] = None,
    endpoint: Annotated[str | None, Option(metavar="URL", help="The S3 endpoint, if it is not AWS.")] = None,
    tokenizer: Annotated[str | None, Option(metavar="NAME", help=_TOKENIZERS)] = None,
) -> None:
    """Make a run folder with a commented run.toml and the coordinator's key."""
    from sparseloco.coordinator.initialize import initialize

    if store is not None and not store.startswith("s3://"):
        raise InputError(f"the store {store!r} is not s3://BUCKET/PREFIX")
    if endpoint and not store:
        raise InputError("--endpoint needs --store")
    changes = {"rounds": _given(total=rounds), "store": _given(url=store, endpoint=endpoint)}
    dataset = initialize(folder, data, preset, tokenizer, changes)
    _say(f"Made a run with {dataset.training_tokens:,} tokens to train on.")
    _say(f"Look over {folder / 'run.toml'}, then start it with: sparseloco coordinator {shlex.quote(str(folder))}")


@data_app.command()
def prepare(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Text or JSON Lines files, or folders of them.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the shards.")],
    tokenizer: Annotated[str, Option(metavar="NAME", help=_TOKENIZERS)] = "bytes",
    as_json: AsJson = False,
) -> None:
    """Turn text into token shards."""
    from sparseloco.training.prepare import prepare

    dataset = prepare(paths, out, tokenizer)
    tokens = dataset.training_tokens + dataset.held_out_tokens
    if as_json:
        counts = {"documents": dataset.documents, "tokens": tokens, "held_out_tokens": dataset.held_out_tokens}
        print(json.dumps(counts | {"shards": len(dataset.shards), "vocabulary": dataset.vocabulary}))
    else:
        _say(f"Prepared {out} (documents: {dataset.documents:,}, tokens: {tokens:,})")


@app.command()
def coordinator(
    folder: RunDir,
    listen: Annotated[str | None, Option(metavar="HOST:PORT", help="In place of server.listen in run.toml.")] = None,
    device: Annotated[str, Option(metavar="NAME", help="For held-out loss: cpu, cuda, cuda:N, mps or auto.")] = "cpu",
) -> None:
    """Serve a run until stopped. It carries on from wherever the store stands."""
    from sparseloco.coordinator.daemon import run_coordinator

    try:
        run(run_coordinator(folder, listen, device))
    except Stopped:
        logging.getLogger(__name__).info("Stopped. Start it again to carry on")


@app.command()
def invite(folder: RunDir) -> None:
    """Print an invite to the running coordinator. Any number of nodes may use it."""
    from sparseloco.cli.access import new_invite

    print(run(new_invite(folder)).text())


@app.command()
def node(
    text: Annotated[str, Argument(metavar="INVITE", envvar="SPARSELOCO_INVITE", help="From `sparseloco invite`.")],
    folder: Annotated[Path | None, Option("--dir", help="Where to keep this node's key and spool.")] = None,
    metrics: Annotated[str | None, Option(metavar="HOST:PORT", help="Serve /metrics and /healthz here.")] = None,
    name: Annotated[str | None, Option(help="Shown in the run's status. The first one given stays.")] = None,
    device: Annotated[str, Option(metavar="NAME", help="auto, cuda, cuda:N, mps or cpu.")] = "auto",
    precision: Annotated[Precision, Option(help="Of the forward and backward passes.")] = "auto",
    micro_batch: Annotated[int | None, Option(min=1, metavar="N", help="Samples in one forward pass.")] = None,
    as_json: AsJson = False,
) -> None:
    """Train until the run ends."""
    from sparseloco.node.daemon import run_node
    from sparseloco.protocol.invites import Invite

    if name is not None and not (0 < len(name) <= 64 and name.isprintable()):
        raise InputError("--name takes 1 to 64 printable characters")
    if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]+)?", device):
        raise InputError(f"--device takes auto, cuda, cuda:N, mps or cpu, not {device!r}")
    result = run(run_node(Invite.parse(text), folder, name, metrics, Hardware(device, precision, micro_batch)))
    ended = f"The run ended after round {result.round}, with fingerprint {result.fingerprint}."
    print(json.dumps(asdict(result)) if as_json else ended)


@app.command()
def status(target: Target, as_json: AsJson = False) -> None:
    """Show how far a run is, and its nodes."""
    from sparseloco.cli.access import read_status
    from sparseloco.coordinator.page import node_rows, summary_lines

    found = run(read_status(target))
    if as_json:
        print(json.dumps(found.model_dump(mode="json")))
        return
    print(found.name, *summary_lines(found), sep="\n")
    rows = node_rows(found)
    width = max((len(row[0]) for row in rows), default=0)
    for name, node_id, activity, verdict in rows:
        print(f"  {name:{width}}  {node_id}  {activity:11}  {verdict}".rstrip())


@app.command()
def verify(target: Target) -> None:
    """Replay the ledger, and check every signature, digest and fingerprint."""
    from sparseloco.cli.replay import verify_run

    record = run(verify_run(target))
    print(f"Verified up to round {record.round}. The fingerprint is {record.fingerprint}.")


@app.command()
def export(target: Target, out: Annotated[Path, Argument(help="A new folder.")]) -> None:
    """Save the newest weights for AutoModelForCausalLM and AutoTokenizer."""
    from sparseloco.cli.replay import export_run

    record = run(export_run(target, out))
    _say(f"Saved the model after round {record.round} ({record.fingerprint}) to {out}")


def _given(**settings: object) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _say(line: str) -> None:
    print(printable(line, 1000))
