// The arithmetic behind the two maps.

const POWER_STEPS = 40;

export function dot(a, b) {
  let sum = 0;
  for (let i = 0; i < a.length; i++) sum += a[i] * b[i];
  return sum;
}

export function unit(vector) {
  const length = Math.sqrt(dot(vector, vector)) || 1;
  return vector.map((value) => value / length);
}

// Every row's score on each of the first `count` principal components.
export function principalScores(vectors, count) {
  const mean = weightedSum(vectors, vectors.map(() => 1 / vectors.length));
  const rows = vectors.map((vector) => vector.map((value, i) => value - mean[i]));
  return Array.from({ length: count }, () => {
    // A fixed start, so that colours stay much the same from one layer to the next.
    let scores = rows.map((_, i) => Math.sin(i + 1) + i / rows.length);
    let direction;
    for (let step = 0; step < POWER_STEPS; step++) {
      direction = unit(weightedSum(rows, scores));
      scores = rows.map((row) => dot(row, direction));
    }
    rows.forEach((row, i) => addScaled(row, direction, -scores[i]));
    const sign = scores.reduce((skew, score) => skew + score ** 3, 0) < 0 ? -1 : 1;
    return scores.map((score) => sign * score);
  });
}

// Maps values to 0..1, with the `clipped` share at each end saturated.
export function scale(values, clipped = 0) {
  const sorted = Float64Array.from(values).sort();
  const skipped = Math.floor(clipped * sorted.length);
  const low = sorted.at(skipped) ?? 0, high = sorted.at(-1 - skipped) ?? 1;
  return { low, high, of: (value) => Math.min(Math.max((value - low) / (high - low || 1), 0), 1) };
}

function weightedSum(rows, weights) {
  const sum = new Float64Array(rows[0].length);
  rows.forEach((row, i) => addScaled(sum, row, weights[i]));
  return sum;
}

function addScaled(target, vector, factor) {
  for (let i = 0; i < target.length; i++) target[i] += factor * vector[i];
}
