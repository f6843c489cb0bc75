// Draws the blocks straight into pixels: a canvas call for each would take seconds at 100,000.

// A mix of two "#rrggbb" colours, as an opaque little-endian pixel.
function pixelOf(colour, other, share) {
  let pixel = 0xff000000;
  for (let channel = 0; channel < 3; channel++) {
    const [a, b] = [colour, other].map((hex) => parseInt(hex.substr(1 + 2 * channel, 2), 16));
    pixel |= Math.round(a + (b - a) * share) << (8 * channel);
  }
  return pixel;
}

// Shades vary by block, so that neighbours too small for an edge still tell apart.
function paletteOf(colour, background) {
  return {
    fills: [0, 0.15, 0.05, 0.2, 0.1].map((share) => pixelOf(colour, "#ffffff", share)),
    edge: pixelOf(colour, "#000000", 0.25),
    dimmed: pixelOf(colour, background, 0.82),
  };
}

// For each row or column of pixels, one interval that is already painted. Most blocks of a large
// recording are one pixel wide or high and fall inside it, and need no painting.
class Painted {
  constructor(lines) {
    this.from = new Int32Array(lines);
    this.to = new Int32Array(lines);
  }

  // Whether the interval was painted already. If not, it now counts as painted.
  covers(line, from, to) {
    if (from >= this.from[line] && to <= this.to[line]) return true;
    const joins = from <= this.to[line] && to >= this.from[line];
    this.from[line] = joins ? Math.min(from, this.from[line]) : from;
    this.to[line] = joins ? Math.max(to, this.to[line]) : to;
    return false;
  }
}

const colourColumn = Uint8Array.from(rects.traits, (n) => allTraits[n].colour);
const bitmapOf = remembering((width, height) => {
  const image = new ImageData(width, height);
  return {
    image,
    pixels: new Uint32Array(image.data.buffer),
    owners: new Int32Array(width * height),
  };
}, 1);

// Gives the image, the rectangle that owns each of its pixels, and those with room for a caption.
function paintBlocks(width, height, ratio, colours, background) {
  const { image, pixels, owners } = bitmapOf(width, height);
  pixels.fill(pixelOf(background, background, 0));
  owners.fill(-1);
  const palettes = colours.map((colour) => paletteOf(colour, background));
  const { start, stop, offset, nbytes, pins, block } = rects;
  const [at, [xLow, xHigh], [yLow, yHigh]] = [positions(), view.x, view.y];
  const [xScale, yScale] = [width / (xHigh - xLow), height / (yHigh - yLow)];
  const flags = matches?.flags;
  const roomy = [];

  // Where blocks share a pixel, matches go over the rest, and pinned blocks over unpinned ones.
  const [DIMMED, UNPINNED, HELD] = [0, 1, 2];
  for (let pass = flags ? DIMMED : UNPINNED; pass <= HELD; pass++) {
    const [rows, columns] = [new Painted(height), new Painted(width)];
    // Every block gets a pixel, and a pinned or matching one two: the smallest may matter most.
    const least = pass === HELD || (flags && pass !== DIMMED) ? Math.round(2 * ratio) : 1;
    for (let i = 0; i < count; i++) {
      if (pass !== (flags && !flags[i] ? DIMMED : pins[i] ? HELD : UNPINNED)) continue;
      const left = (at[start[i]] - xLow) * xScale;
      const right = (at[stop[i]] - xLow) * xScale;
      const bottom = (yHigh - offset[i]) * yScale;
      const top = bottom - nbytes[i] * yScale;
      if (right < 0 || left >= width || bottom < 0 || top >= height) continue;
      const x0 = clamp(Math.round(left), 0, width - 1);
      const x1 = clamp(Math.round(right), x0 + 1, width);
      const y1 = clamp(Math.round(bottom), least, height);
      const y0 = clamp(Math.round(top), 0, y1 - least);
      if (
        x1 - x0 === 1 ? columns.covers(x0, y0, y1) : y1 - y0 === least && rows.covers(y0, x0, x1)
      ) {
        continue;
      }
      const { fills, edge, dimmed } = palettes[colourColumn[i]];
      const fill = pass === DIMMED ? dimmed : fills[block[i] % fills.length];
      const edged = pass !== DIMMED && x1 - x0 > 3 * ratio && y1 - y0 > 3 * ratio;
      for (let y = y0; y < y1; y++) {
        const colour = edged && y === y0 ? edge : fill;
        for (let p = y * width + x0, end = y * width + x1; p < end; p++) {
          pixels[p] = colour;
          owners[p] = i;
        }
        if (edged && left >= 0) pixels[y * width + x0] = edge;
      }
      if (edged && x1 - x0 > 44 * ratio && y1 - y0 > 12 * ratio) roomy.push(i);
    }
  }
  return { image, owners, roomy };
}
