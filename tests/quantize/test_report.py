"""The report's verdict and advice follow from the measurements, and its page treats users' text as text."""

import html
import re
import tomllib
from dataclasses import replace

import pytest

from loftshard.base.options import options_of
from loftshard.format.codebook import default_codebook
from loftshard.format.layout import MatrixSpec, lay_out
from loftshard.format.manifest import STAGE_ONE, Manifest, SourceIdentity
from loftshard.quantize.report import advice, build_report, summary
from loftshard.quantize.report_html import report_page
from loftshard.quantize.settings import LoftqSettings
from loftshard.quantize.solver.matrix import Errors


def measured(errors, bits=4, rank=8, calibration="synthetic", unreached=0, name="m"):
    """A report and its manifest, for matrices with these errors. RTN's error is 10% in each."""
    codebook, rtn = (default_codebook(bits), 0.1) if bits < 16 else (None, 0.0)
    specs = [MatrixSpec(f"{name}{i}.weight", 64, 128, bits, codebook, rank, 1.0) for i in range(len(errors))]
    settings = {"bits": bits, "rank": rank, "calibration": calibration}
    source = SourceIdentity(name, None, "tiny")
    manifest = Manifest(STAGE_ONE, None, source, settings, (lay_out("layer", specs),), (), ())
    return build_report(manifest, [Errors(error, rtn, unreached) for error in errors], {}), manifest


@pytest.mark.parametrize(
    ("errors", "bits", "headline"),
    [
        ([0.02, 0.04, 0.3], 4, "Clearly better than QLoRA's round-to-nearest NF4: 60% less error."),
        ([0.09], 4, "Slightly better than QLoRA's round-to-nearest NF4: 10% less error."),
        ([0.1], 4, "No better than QLoRA's round-to-nearest NF4."),
        ([0.05], 2, "Clearly better than round-to-nearest at the same bits: 50% less error."),
        ([0.0], 16, "There is no quantization error: every matrix keeps its bf16 values."),
    ],
)
def test_the_page_opens_with_the_verdict(errors, bits, headline):
    page = html.unescape(report_page(*measured(errors, bits)))
    assert re.search("<p[^>]*>(.*?)</p>", page)[1] == headline
    assert ("does not show that the model is as good as 4-bit QLoRA" in page) == (bits < 4)


def test_the_worst_matrix_is_named_with_a_rule_that_gives_it_more_bits():
    report, manifest = measured([0.02, 0.3, 0.04])
    assert "lower in 2 of 3 matrices. The largest is 30.00%, in m1." in summary(report)[1]
    worst = report_page(report, manifest).partition("The worst matrices")[2].partition("<h2>")[0]
    assert re.findall("<tr><td>(.*?)<", worst) == ["m1", "m2", "m0"]
    rule = html.unescape(re.search("(?s)<pre>(.*)</pre>", worst)[1])
    assert tomllib.loads(rule) == {"rule": [{"match": "m1", "bits": 8}]}


@pytest.mark.parametrize(
    ("values", "flags"),
    [
        ({}, ["--calibration FILE", "--bits 5", "--rank 16"]),
        ({"calibration": "none", "bits": 8}, ["--calibration FILE", "--calibration synthetic", "--rank 16"]),
        (
            {"calibration": "a.txt", "bits": 2, "rank": 64, "unreached": 3},
            ["--calibration-tokens", "--bits 4"],
        ),
        ({"calibration": "a.txt", "bits": 8, "rank": 0}, ["--rank", "--target-modules"]),
        ({"bits": 16}, []),
    ],
)
def test_advice_names_only_real_flags_that_would_change_something(values, flags):
    report, manifest = measured([0.05], **values)
    assert re.findall("`(--.*?)`", " ".join(advice(report, manifest.settings))) == flags
    real = {"--" + spec.name.replace("_", "-") for spec in options_of(LoftqSettings)}
    assert {flag.split()[0] for flag in flags} <= real


def test_users_text_stays_text():
    text = "<b>a & `b`</b>"
    report, manifest = measured([0.05], name=text)
    page = report_page(report, replace(manifest, settings={**manifest.settings, "calibration": text}))
    assert "<b>" not in page
    assert "<code>b</code>" not in page
    assert f"--calibration {html.escape(text)}" in page
