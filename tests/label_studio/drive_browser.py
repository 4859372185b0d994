"""Review a project in Label Studio's editor, and print what is displayed, as JSON.

python drive_browser.py URL EMAIL PASSWORD PROJECT_ID TASK_COUNT SCREENSHOT_DIRECTORY

This runs in Label Studio's environment, which has Playwright but not multibox. For each task of the
labeling queue, it measures the boxes and the red object on the screen, and clicks Submit.
"""

import json
import shutil
import sys
from io import BytesIO

import numpy as np
from PIL import Image
from playwright.sync_api import sync_playwright

CHROMIUM_FLAGS = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
IS_TASK_DRAWN = """(previousIds) => {
  const regions = window.Htx?.annotationStore?.selected?.regions ?? [];
  return regions.length && !previousIds.includes(Htx.task.id) && !Htx.isLoading
    && regions.every((region) => region.shapeRef && region.parent.imageIsLoaded);
}"""
# In page coordinates: the canvas, and the rectangles that Konva has drawn on it.
MEASURE_TASK = """() => {
  const { regions } = Htx.annotationStore.selected;
  const canvas = regions[0].shapeRef.getStage().container().getBoundingClientRect();
  const boxes = regions.map(({ shapeRef }) => {
    const { x, y, width, height } = shapeRef.getClientRect({ skipStroke: true });
    return [x, y, x + width, y + height];
  });
  const labels = regions.flatMap((region) => region.labels);
  return { id: Htx.task.id, data: Htx.task.data, canvas: canvas.toJSON(), boxes, labels };
}"""
HIDE_BOXES = """async () => {
  Htx.annotationStore.selected.regions.forEach((region) => region.toggleHidden());
  await new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)));
}"""


def locate_red_object(screenshot):
    pixels = np.asarray(Image.open(BytesIO(screenshot)).convert("RGB")).astype(int)
    rows, columns = np.nonzero(pixels[..., 0] - pixels[..., 1:].max(2) > 128)
    return [int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1]


def review_task(page, previous_ids, screenshot_directory):
    page.wait_for_function(IS_TASK_DRAWN, arg=previous_ids)
    page.screenshot(path=f"{screenshot_directory}/task-{page.evaluate('Htx.task.id')}.png")
    task = page.evaluate(MEASURE_TASK)
    page.evaluate(HIDE_BOXES)
    task["object"] = locate_red_object(page.screenshot(clip=task["canvas"]))
    with page.expect_response(lambda r: r.request.method == "POST" and "/annotations" in r.url):
        page.get_by_role("button", name="Submit").first.click()
    return task


def main(url, email, password, project_id, task_count, screenshot_directory):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS
        )
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.set_default_timeout(120_000)
        # The server would download these tips from GitHub.
        page.route(lambda url: "heidi-tips" in url, lambda route: route.abort())
        page.goto(f"{url}/user/login/?next=/projects/{project_id}/data?labeling=1")
        page.fill("#email", email)
        page.fill("#password", password)
        page.press("#password", "Enter")
        tasks = []
        try:
            for _ in range(int(task_count)):
                tasks.append(review_task(page, [t["id"] for t in tasks], screenshot_directory))
        finally:
            page.screenshot(path=f"{screenshot_directory}/last.png")
    print(json.dumps(tasks))


if __name__ == "__main__":
    main(*sys.argv[1:])
