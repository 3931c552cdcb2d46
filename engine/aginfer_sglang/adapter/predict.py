"""`python -m aginfer_sglang.adapter.predict MODEL [SGLANG_FLAGS]`: print the level as JSON, loading no weights."""

import argparse
import contextlib
import json
import sys

import msgspec
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs, prepare_server_args

from aginfer_sglang.adapter import announce, defaults, support
from aginfer_sglang.adapter.wrap import replace


def predict(model: str, *flags: str) -> dict[str, object]:
    """Flags that SGLang refuses on this host may be meant for another, so they get a level too."""
    # What is unmet is reported here, beside the level.
    replace(announce, "check_demands", lambda *_: None)
    words, refusal = ["--model-path", model, *flags], None
    try:
        record = prepare_server_args(words)
    except Exception as error:
        refusal, parser = f"{type(error).__name__}: {error}", argparse.ArgumentParser()
        ServerArgs.add_cli_args(parser)
        record = defaults.unresolved(parser.parse_args(words))
    foreseen, no_codec, no_disk = support.foresee(record)
    unmet = announce.demands().unmet(foreseen, no_codec=no_codec, no_disk=no_disk)
    return {"support": msgspec.to_builtins(foreseen), "unmet": unmet, "refusal": refusal}


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        load_plugins()
        prediction = predict(*sys.argv[1:])
    print(json.dumps(prediction))
