"""The chat page, in headless Chromium. Run by tools/check-clients."""

import os
import shutil
from pathlib import Path

import pytest
from clients import metric, root
from conftest import serving
from made_up import PLAIN, THINKS, reciting
from playwright.sync_api import expect, sync_playwright

HOSTILE = [
    "<script>window.ran = true</script>",
    '<img src="/stolen" onerror="window.ran = true">',
    "[press](javascript:window.ran=true)",
]
ANSWER = f"""## Two ways

Use **bold `code`** or *stress*, as in [the manual](https://example.com/a_b). 2*3*4 and a_b_c stay.
{HOSTILE[0]} {HOSTILE[1]} {HOSTILE[2]} ![picture](https://example.com/stolen.png)

1. First
   - inner
2. Second

```html
<b onclick="window.ran = true">a line of code that is a good deal wider than the screen of a telephone</b>
```

| Kernel | Phase |
|---|---|
| gemm | <i>prompt</i> |

> A quotation."""


@pytest.fixture
def page():
    """Afterwards, it checks that no script failed and that nothing but the server was asked for."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, errors, addresses = browser.new_page(), [], []
        expect.set_options(timeout=60_000)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: addresses.append(request.url))
        yield page
        assert errors == [] and [it for it in addresses if "stolen" in it or not it.startswith(page.url)] == []


def say(page, text):
    expect(page.locator("#model option").first).to_be_attached()
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_markdown_is_shown_and_html_stays_text(page, recite, tmp_path):
    pieces = [ANSWER[start : start + 40] for start in range(0, len(ANSWER) - 1, 40)]
    client = recite(["<think>", HOSTILE[1], "</think>", *pieces], THINKS)
    page.goto(root(client))
    for key, problem in [("wrong", "needs its API key"), ("secret", "is wrong")]:
        expect(page.get_by_role("alert")).to_contain_text(problem)
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
    say(page, "Show me <b>everything</b>.")
    expect(page.locator(".speed")).to_contain_text("in the prompt")
    expect(page.locator("#kernels")).to_contain_text("f32_matvec_")

    text = page.locator(".text")
    for selector, words in [
        ("h2", "Two ways"),
        ("strong > code", "code"),
        ("em", "stress"),
        ("ol > li > ul > li", "inner"),
        ("td:last-child", "<i>prompt</i>"),
        ("blockquote", "A quotation."),
    ]:
        expect(text.locator(selector)).to_have_text(words)
    assert all(words in text.inner_text() for words in [*HOSTILE, "2*3*4 and a_b_c", "<b onclick"])
    assert [link.get_attribute("href")[:20] for link in text.locator("a").all()] == ["https://example.com/"] * 2
    expect(page.locator("#turns :is(script, img, b, i)")).to_have_count(0)
    expect(page.locator(".reasoning")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.locator(".reasoning")).to_have_text(HOSTILE[1], use_inner_text=True)
    assert page.evaluate("() => window.ran") is None

    for name, width, scheme in [("wide", 1200, "light"), ("narrow", 360, "dark")]:
        page.set_viewport_size({"width": width, "height": 860})
        page.emulate_media(color_scheme=scheme)
        page.screenshot(path=Path(os.environ.get("WIDELANE_SCREENSHOTS", tmp_path)) / f"{name}.png")
        assert (
            page.evaluate("() => ['html', 'main'].map(tag => document.querySelector(tag).scrollWidth)") == [width] * 2
        )


def test_choosing_a_model_stopping_and_going_on(page, tmp_path, monkeypatch):
    monkeypatch.setenv("WIDELANE_CACHE", str(tmp_path))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    for name, script, options in [("brief", ["Yes."], {}), ("endless", ["More. "], {"repeats": True})]:
        folder = tmp_path / "models-v1" / f"owner--{name}" / "F32"
        folder.mkdir(parents=True)
        reciting(folder / "model.gguf", script, PLAIN, context=100_000, **options)
    with serving(None, "--models", "-t", "1", "-c", "100000", "--speculate", "off", key=None) as client:
        page.goto(root(client))
        page.get_by_label("Model", exact=True).select_option("owner/endless:F32")
        say(page, "Talk.")
        expect(page.locator(".speed")).to_contain_text("tokens/s")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".speed")).to_contain_text("stopped")
        said = page.locator(".text").inner_text()

        page.get_by_label("Model", exact=True).select_option("owner/brief:F32")
        say(page, "Done?")
        expect(page.locator(".text").last).to_have_text("Yes.")
        expect(page.locator(".speed").last).to_contain_text("in the prompt")
        assert metric(client, "requests_cancelled_total") == 1
        assert int(page.locator(".speed").last.inner_text().split(" in the prompt")[0].split()[-1]) > len(said) > 0

        page.get_by_role("button", name="New chat").click()
        say(page, "x" * 100_001)
        expect(page.get_by_role("alert")).to_contain_text("maximum context length")
        expect(page.locator("article")).to_have_count(0)
        assert len(page.get_by_label("Message").input_value()) == 100_001
