// Each image is sent once, at the minimum score threshold, and the slider filters on the client.
// This matches server-side filtering, because NMS never suppresses a box with a lower-scoring one.

const byId = (id) => document.getElementById(id);
const settings = JSON.parse(byId("settings").textContent);
const colors = new Map(settings.classes.map((name, index) => [name, settings.colors[index]]));
const slider = byId("threshold");
const imageLink = document.createElement("a");
const hiddenClasses = new Set();
const SLIDER_STEPS = { ArrowLeft: -0.01, ArrowDown: -0.01, ArrowRight: 0.01, ArrowUp: 0.01 };
const classThresholds = new Map(settings.classes.map((name, index) => [name, settings.thresholds[index]]));
const hasClassThresholds = settings.thresholds.some((value) => value !== settings.score);

let threshold = null; // until the slider is moved, each class has the server's threshold
let displayedFile = null;
let record = null; // the server's response for the displayed image
let views = []; // for each detection: its box, its row in the list, and its tick above the slider
let request = null; // AbortController of the active request

function createElement(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children); // strings become text, never markup
  return node;
}

function applyClassColor(node, label) {
  const [red, green, blue] = colors.get(label);
  node.style.setProperty("--color", `rgb(${red} ${green} ${blue})`);
  node.style.setProperty("--text-color", 0.3 * red + 0.59 * green + 0.11 * blue > 140 ? "#000" : "#fff");
  return node;
}

const formatPercent = (fraction) => `${100 * fraction}%`;

function setBlobUrl(target, attribute, blob) {
  URL.revokeObjectURL(target[attribute]);
  target[attribute] = URL.createObjectURL(blob);
}

// Unlike `location`, this URL never contains credentials, which `fetch` rejects.
const getEndpointUrl = (name, options) => new URL(`${name}?${new URLSearchParams(options)}`, location.origin + location.pathname);

async function postImage(endpoint, file, options, signal) {
  if (file.size > settings.max_megabytes * 1e6) {
    throw new Error(`The file is over this server's limit of ${settings.max_megabytes} MB.`);
  }
  const response = await fetch(getEndpointUrl(endpoint, options), { method: "POST", body: file, signal })
    .catch(() => Promise.reject(new Error("The server cannot be reached, or the file cannot be read.")));
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  throw new Error(detail ?? `The server returned status ${response.status}.`);
}

function showError(file, error) {
  byId("error").replaceChildren(createElement("b", "", file.name), error.message);
  byId("error").hidden = false;
}

async function detectObjects(file) {
  if (!file) return;
  request?.abort();
  const { signal } = (request = new AbortController());
  const started = performance.now();
  byId("error").hidden = true;
  byId("stage").ariaBusy = "true";
  try {
    const response = await postImage("preview", file, { score: settings.min_score }, signal);
    const result = await response.json();
    if (!signal.aborted) showResult(file, result, performance.now() - started);
  } catch (error) {
    if (signal.aborted) return;
    clearResult();
    showError(file, error);
  }
  if (!signal.aborted) byId("stage").ariaBusy = "false";
}

// The server draws the displayed detections at full resolution, as `predict --out` does.
async function saveAnnotatedImage() {
  const [file, button, shown] = [displayedFile, byId("save-image"), getShownDetections()];
  const classes = [...new Set(shown.map(({ label }) => label))].map((label) => ["classes", label]);
  const options = shown.length ? [...getScoreOption(), ["max_detections", shown.length], ...classes] : { score: 1 };
  byId("error").hidden = button.disabled = true;
  try {
    const response = await postImage("annotate", file, options);
    setBlobUrl(imageLink, "href", await response.blob());
    imageLink.download = `${file.name.replace(/\.[^.]+$/, "")}-annotated.jpg`;
    imageLink.click();
  } catch (error) {
    showError(file, error);
  }
  button.disabled = false;
}

function clearResult() {
  record = displayedFile = null;
  views = [];
  for (const id of ["boxes", "detections", "scores", "filters", "about", "count"]) byId(id).replaceChildren();
  URL.revokeObjectURL(byId("download").href);
  byId("download").removeAttribute("href");
  byId("image").removeAttribute("src");
  byId("figure").hidden = byId("results").hidden = true;
  byId("dropzone").hidden = false;
}

function showResult(file, result, milliseconds) {
  record = { ...result.record, image: file.name };
  displayedFile = file;
  const { width, height } = record;
  byId("figure").style.setProperty("--aspect", width / height);
  byId("image").src = result.preview;
  byId("about").replaceChildren(createElement("bdi", "", file.name), createElement("br", ""), `${width} × ${height} · ${Math.round(milliseconds)} ms`);
  byId("download").download = `${file.name}.json`;

  views = record.detections.map(createView);
  byId("boxes").replaceChildren(...views.map(({ box }) => box).reverse()); // highest score on top
  byId("detections").replaceChildren(...views.map(({ row }) => row));
  byId("scores").replaceChildren(...views.map(({ mark }) => mark));
  hiddenClasses.clear();
  byId("filters").replaceChildren(...[...new Set(views.map(({ detection }) => detection.label))].map(createFilterButton));

  byId("dropzone").hidden = true;
  byId("figure").hidden = byId("results").hidden = byId("classes").open = false;
  updateView();
}

function createView(detection) {
  const { label, score, box: [x0, y0, x1, y1] } = detection;
  const { width, height } = record;
  const box = applyClassColor(createElement("div", "box", createElement("span", "", createElement("bdi", "", label), ` ${score.toFixed(2)}`)), label);
  Object.assign(box.style, {
    left: formatPercent(x0 / width),
    top: formatPercent(y0 / height),
    width: formatPercent((x1 - x0) / width),
    height: formatPercent((y1 - y0) / height),
  });
  // Keep the caption inside the image.
  box.classList.toggle("caption-inside", y0 / height < 0.07);
  box.classList.toggle("caption-right", x0 / width > 0.7);

  const row = applyClassColor(createElement("li", "", createElement("bdi", "", label), createElement("i", "bar"), score.toFixed(2)), label);
  row.style.setProperty("--score", formatPercent(score));
  row.tabIndex = 0;
  for (const [event, isActive] of Object.entries({ pointerenter: true, focus: true, pointerleave: false, blur: false })) {
    row.addEventListener(event, () => box.classList.toggle("highlighted", isActive));
  }

  const mark = applyClassColor(createElement("i", ""), label);
  mark.style.left = formatPercent((score - settings.min_score) / (1 - settings.min_score));
  return { detection, box, row, mark };
}

function createFilterButton(label) {
  const button = applyClassColor(createElement("button", "", createElement("bdi", "", label), createElement("b", "")), label);
  button.value = label;
  button.onclick = () => {
    if (!hiddenClasses.delete(label)) hiddenClasses.add(label);
    updateView();
  };
  return button;
}

const getScoreOption = () => (threshold === null ? [] : [["score", threshold]]);
const getDetectionsAboveThreshold = () => record.detections.filter(({ label, score }) => score > (threshold ?? classThresholds.get(label)));
const getShownDetections = () => getDetectionsAboveThreshold().filter(({ label }) => !hiddenClasses.has(label));

function updateView() {
  const sliderValue = threshold ?? settings.score;
  const isPerClass = threshold === null && hasClassThresholds;
  slider.value = sliderValue;
  byId("threshold-value").value = isPerClass ? "per class" : sliderValue.toFixed(2);
  const header = settings.has_api_key ? ' -H "Authorization: Bearer $MULTIBOX_API_KEY"' : "";
  byId("command").textContent = `curl${header} -F file=@photo.jpg '${getEndpointUrl("predict", isPerClass ? {} : { score: sliderValue })}'`;
  if (!record) return;

  const aboveThreshold = getDetectionsAboveThreshold();
  const shown = new Set(getShownDetections());
  for (const { detection, box, row, mark } of views) {
    box.hidden = row.hidden = !shown.has(detection);
    mark.classList.toggle("filtered", box.hidden);
  }
  for (const button of byId("filters").children) {
    const count = aboveThreshold.filter(({ label }) => label === button.value).length;
    button.hidden = count === 0;
    button.lastChild.textContent = count;
    button.ariaPressed = String(!hiddenClasses.has(button.value));
  }
  hideCoveredCaptions();
  byId("count").textContent = shown.size ? `${shown.size} object${shown.size > 1 ? "s" : ""}` : "No objects at this threshold";
  const json = JSON.stringify({ ...record, detections: [...shown] });
  setBlobUrl(byId("download"), "href", new Blob([json, "\n"], { type: "application/json" }));
}

// A caption that would overlap a higher-scoring one is shown only on hover.
function hideCoveredCaptions() {
  const captions = views.filter(({ box }) => !box.hidden).map(({ box }) => [box, box.firstChild.getBoundingClientRect()]);
  const placed = [];
  for (const [box, a] of captions) {
    const overlaps = placed.some((b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom);
    box.classList.toggle("covered", overlaps);
    if (!overlaps) placed.push(a);
  }
}

function setThreshold(value) {
  threshold = Math.min(1, Math.max(settings.min_score, Math.round(100 * value) / 100));
  updateView();
}

slider.oninput = () => setThreshold(slider.valueAsNumber);
slider.onkeydown = (event) => {
  if (!(event.key in SLIDER_STEPS)) return;
  event.preventDefault();
  setThreshold((threshold ?? settings.score) + SLIDER_STEPS[event.key]);
};
byId("choose").onclick = () => byId("file").click();
byId("file").onchange = ({ target }) => {
  detectObjects(target.files[0]);
  target.value = ""; // so that the same file can be selected again
};
byId("save-image").onclick = saveAnnotatedImage;
window.onresize = hideCoveredCaptions;
document.onpaste = (event) => detectObjects(event.clipboardData.files[0]);
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  detectObjects(event.dataTransfer.files[0]);
};
updateView();
