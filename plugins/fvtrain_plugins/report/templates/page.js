// Sorts the tables, and plays each gallery's videos in step.

function sortBy(header) {
  const rising = header.getAttribute("aria-sort") !== "ascending";
  for (const other of header.parentNode.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", rising ? "ascending" : "descending");
  const body = header.closest("table").tBodies[0];
  const cellOf = (row) => row.cells[header.cellIndex];
  const compare = (first, second) => {
    const [a, b] = [cellOf(first), cellOf(second)];
    if (!a.textContent || !b.textContent) return !a.textContent - !b.textContent; // blanks go last
    const order =
      a.dataset.order && b.dataset.order
        ? a.dataset.order - b.dataset.order
        : a.textContent.localeCompare(b.textContent, "en", { numeric: true });
    return rising ? order : -order;
  };
  body.append(...[...body.rows].sort(compare));
}

for (const button of document.querySelectorAll(".sortable th button")) {
  button.addEventListener("click", () => sortBy(button.parentNode));
}

document.querySelector("#schedule")?.addEventListener("change", ({ target }) => {
  for (const row of document.querySelectorAll(".sortable tbody tr")) {
    const { schedule } = row.dataset; // a row with no scores has none, and stays in view
    row.hidden = target.value !== "" && schedule !== "" && schedule !== target.value;
  }
});

function keepInStep(gallery) {
  const videos = [...gallery.querySelectorAll("video")];
  const [button, slider] = gallery.querySelectorAll("button, input");
  let [paused, visible] = [false, false];
  const length = () => Math.max(...videos.map((video) => video.duration || 0));
  const longest = () => videos.find((video) => video.duration === length());

  // They start together, once the slowest is ready, and again when the last has ended.
  function goOn() {
    if (paused || !visible) return videos.forEach((video) => video.pause());
    const playable = videos.filter((video) => !video.error);
    if (playable.some((video) => video.seeking || video.readyState < 2)) return;
    if (playable.every((video) => video.ended)) return seek(0);
    for (const video of playable) if (!video.ended) video.play().catch(() => {});
  }

  function seek(time) {
    for (const video of videos) {
      video.pause();
      video.currentTime = time;
    }
  }

  function pause(wanted) {
    paused = wanted;
    button.textContent = paused ? "Play" : "Pause";
    goOn();
  }

  for (const video of videos) {
    video.autoplay = video.loop = false; // those are for a viewer that runs no script
    video.pause();
    for (const event of ["loadeddata", "seeked", "ended", "error"]) video.addEventListener(event, goOn);
    video.addEventListener("timeupdate", () => {
      if (!paused && video === longest()) slider.value = video.currentTime / length();
    });
  }
  button.addEventListener("click", () => pause(!paused));
  slider.addEventListener("input", () => {
    pause(true);
    seek(slider.value * length());
  });
  new IntersectionObserver((entries) => {
    visible = entries.at(-1).isIntersecting;
    if (visible && !paused) seek(0);
    goOn();
  }).observe(gallery);
}

document.querySelectorAll(".gallery").forEach(keepInStep);
