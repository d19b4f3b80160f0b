"""One visit to a real JupyterLab, started by `forklab lab`. The tests share its page, and each resets it."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time

import nbformat
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

CELLS = [
    "from forklab_widgets import Explorer\n(explorer := Explorer('gemm.f32.96x96x96', 'cpu', peers=[]))",
    "print('pins:', explorer.pins, 'measured:', len(explorer.measurements))",
    "print('waiting', flush=True)\nexplorer.wait()\nprint('free')",
]
PATIENCE = 120_000  # milliseconds


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("lab"), secrets.token_hex(16)
    book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(each) for each in CELLS])
    book.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(book, folder / "visit.ipynb")
    homes = ("FORKLAB_HOME", "IPYTHONDIR", "JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR")
    variables = os.environ | {name: str(folder / f".{name}") for name in homes} | {"JUPYTER_TOKEN": token}
    options = ["--folder", folder, "--no-browser", "--LabApp.expose_app_in_browser=True"]
    process = psutil.Popen(
        [sys.executable, "-m", "forklab", "lab", *options], env=variables, stdin=subprocess.DEVNULL
    )
    try:
        while (
            not (started := [each.read_text() for each in folder.glob(".*/jpserver-*.json")])
            or not started[0]
        ):
            assert process.poll() is None
            time.sleep(0.2)
        yield f"{json.loads(started[0])['url']}lab/tree/visit.ipynb?token={token}"
    finally:
        for each in [*process.children(recursive=True), process]:
            each.kill()
        process.wait()


@pytest.fixture(scope="module")
def lab(server):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(
            viewport={"width": 1280, "height": 900}, permissions=["clipboard-read", "clipboard-write"]
        )
        page.set_default_timeout(PATIENCE)
        expect.set_options(timeout=PATIENCE)
        page.goto(server)
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
        )
        run_cell(page, 0)
        yield page
        browser.close()


def command(page, name, **arguments):
    page.evaluate("([name, args]) => { jupyterapp.commands.execute(name, args) }", [name, arguments])


@pytest.fixture
def explorer(lab):
    live = lab.locator(".fl-explorer:not(.fl-copy)")
    enter(live.get_by_label("Workload"), "gemm.f32.96x96x96")
    yield live
    if live.get_by_role("button", name="Clear").is_enabled():
        live.get_by_role("button", name="Clear").click()
        expect(live.locator(".fl-pinned")).to_have_count(0)


def enter(box, text):
    box.fill(text)
    box.press("Enter")


def tab(explorer, name):
    explorer.locator(".fl-tabs").get_by_role("button", name=name).click()
    return explorer.locator(".fl-page")


def run_cell(lab, position):
    lab.evaluate(f"jupyterapp.shell.currentWidget.content.activeCellIndex = {position}")
    command(lab, "notebook:run-cell")
    return lab.locator(".jp-CodeCell").nth(position).locator(".jp-OutputArea")


def test_it_fits_a_laptop_and_its_static_copy_hides(lab, explorer):
    expect(explorer.get_by_role("tree")).to_be_visible()
    expect(lab.locator(".fl-copy")).to_have_count(1)
    expect(lab.locator(".fl-copy")).to_be_hidden()
    assert explorer.evaluate("box => box.scrollWidth <= box.clientWidth && box.offsetHeight < 650")


def test_expand_by_mouse_and_keyboard_then_measure_a_leaf(lab, explorer):
    tree = explorer.get_by_role("tree")
    closed = tree.locator("[aria-expanded=false]:not(.fl-faint)").first
    branch = tree.locator(f"#{closed.get_attribute('id')}")
    branch.click()
    expect(branch).to_have_attribute("aria-expanded", "true")
    lab.keyboard.press("ArrowLeft")
    expect(branch).to_have_attribute("aria-expanded", "false")
    for _ in range(16):
        lab.keyboard.press("ArrowRight")
    expect(explorer.locator(".fl-selected b")).to_have_text("Leaf")
    lab.keyboard.press("Enter")
    expect(tab(explorer, "Times").get_by_alt_text(re.compile("Timing distributions"))).to_be_visible()
    expect(branch.locator(".fl-time")).to_have_text(re.compile("[µm]s"))
    expect(lab.locator(".jp-CodeCell")).to_have_count(len(CELLS))  # no key reached the notebook


def test_pin_diff_copy_and_undo(lab, explorer):
    enter(explorer.get_by_label("TILE", exact=True), "nonsense")
    expect(explorer.get_by_role("status")).to_contain_text("is not a TILE value")
    enter(explorer.get_by_label("TILE", exact=True), "f2x16/k8")
    expect(explorer.locator(".fl-selected")).to_contain_text("TILE=f2x16/k8")

    page = tab(explorer, "Code")
    page.get_by_role("button", name="Diff").click()
    expect(page).to_contain_text("This leaf is held")
    enter(explorer.get_by_label("TILE", exact=True), "f3x16/k8")
    expect(page.locator("del").first).to_contain_text("TILE=f2x16/k8")
    expect(page.locator("ins").first).to_contain_text("TILE=f3x16/k8")
    expect(run_cell(lab, 1)).to_contain_text("{'TILE': 'f3x16/k8'}")

    page = tab(explorer, "Share")
    page.get_by_label("Copy FORKLAB_KNOBS").click()
    expect(page.get_by_label("Copy FORKLAB_KNOBS")).to_have_text("Copied")
    assert "TILE=f3x16/k8" in lab.evaluate("navigator.clipboard.readText()")
    explorer.get_by_role("button", name="Undo").click()
    expect(explorer.get_by_label("TILE", exact=True)).to_have_value("f2x16/k8")


def test_stop_works_while_the_kernel_is_busy_and_keeps_what_was_measured(lab, explorer):
    page = tab(explorer, "Sweep")
    expect(page.get_by_label("Values")).to_have_value(re.compile("96"))
    enter(page.get_by_label("Values"), " ".join(map(str, range(8, 200))))
    expect(page.locator("tbody tr").first).to_contain_text(re.compile("[µm]s"))
    output = run_cell(lab, 2)
    expect(output).to_have_text(re.compile(r"waiting\s*$"))
    explorer.get_by_role("button", name="Stop").click()
    expect(output).to_contain_text("free")
    expect(explorer.get_by_role("status")).to_contain_text("Stopped")
    expect(explorer.get_by_role("button", name="Tune")).to_be_enabled()
    assert 1 <= page.locator("tbody tr").count() < 192


def test_it_follows_the_dark_theme(lab, explorer):
    picture = tab(explorer, "Analysis").locator("img").first
    expect(picture).to_have_css("filter", "none")
    light = explorer.evaluate("box => getComputedStyle(box).backgroundColor")
    command(lab, "apputils:change-theme", theme="JupyterLab Dark")
    expect(picture).to_have_css("filter", re.compile("invert"))
    expect(explorer).not_to_have_css("background-color", light)
