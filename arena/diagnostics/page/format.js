// Numbers as text.

function formatBytes(bytes, exact = false) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
  let unit = 0;
  for (; bytes >= 1024 && unit < units.length - 1; unit++) bytes /= 1024;
  const number = exact ? Number(bytes.toFixed(3)) : bytes.toFixed(unit ? 1 : 0);
  return `${number}\u00a0${units[unit]}`;
}

// `scale` chooses the unit, so that the ticks of one axis share it.
function formatTime(nanoseconds, scale = nanoseconds, digits = 4) {
  const units = [
    [1e9, "s"],
    [1e6, "ms"],
    [1e3, "\u00b5s"],
  ];
  const [size, unit] = units.find(([size]) => scale >= size) ?? [1, "ns"];
  return `${Number((nanoseconds / size).toPrecision(digits))}\u00a0${unit}`;
}

const COUNTS = new Intl.NumberFormat("en-US");
const formatCount = (number) => COUNTS.format(number);
const counted = (number, noun) => `${formatCount(number)}\u00a0${noun}${number === 1 ? "" : "s"}`;

function formatShare(share) {
  const percent = Math.round(100 * share);
  return percent === 0 ? "<1%" : percent === 100 && share < 1 ? ">99%" : `${percent}%`;
}

// A formatter for sizes that a reader will compare. If two would look alike, all are given in bytes.
function comparingFormat(...sizes) {
  const distinct = new Set(sizes.map((size) => formatBytes(size))).size === new Set(sizes).size;
  return (size) => (distinct ? formatBytes(size) : counted(size, "byte"));
}
