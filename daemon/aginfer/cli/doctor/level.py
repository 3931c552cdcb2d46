"""The level that the engine will have, by SGLang's own reading of the flags and the model's configuration."""

import msgspec

from aginfer import levels
from aginfer.cli.doctor.finding import Finding
from aginfer.cli.doctor.runtime import Failed, run_module
from aginfer.cli.launch.engine import known_support
from aginfer.protocol import Support, SupportLevel


class _Prediction(msgspec.Struct):
    support: Support
    unmet: str | None
    refusal: str | None


def check_level(model: str, flags: tuple[str, ...], demands: levels.Demands, *, gpu: bool) -> list[Finding]:
    if (known := known_support()).level == "gated":
        return [_finding(known, demands.unmet(known))]
    variables = {"AGINFER_NOTIFY_URL": "http://127.0.0.1"} | demands.variables()
    variables |= {} if gpu else {"SGLANG_PLATFORM": "aginfer_cpu"}
    try:
        output = run_module("aginfer_sglang.adapter.predict", [model, *flags], variables)
    except Failed as error:
        return [Finding("FAIL", "level", f"SGLang cannot read the model or the flags: {error}", "check --model")]
    prediction = msgspec.json.decode(output.splitlines()[-1], type=_Prediction)
    findings = [_finding(prediction.support, prediction.unmet)]
    if prediction.refusal:
        findings.append(Finding("FAIL", "flags", f"SGLang refuses this model and flags here: {prediction.refusal}"))
    return findings


def level_finding(support: Support, required: SupportLevel | None) -> Finding:
    return _finding(support, levels.Demands(required).unmet(support))


def _finding(support: Support, unmet: str | None) -> Finding:
    if unmet:
        return Finding("FAIL", "level", unmet, "remove the cause, or ask for less")
    return Finding("ok" if support.level == "managed" else "warn", "level", str(support))
