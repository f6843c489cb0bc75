// Batched matrix products. A workgroup has a tile of the result, and each thread 4 x 4 of its
// elements in registers. Each element is one chain of multiply-adds, in the order of k.

const matmul_depth = 16;
const matmul_down = THREADS / ACROSS;

// For each k of a step, the tile's rows of a and its columns of b, in fours. The spare four keeps
// the threads that write one k each in different banks.
var<workgroup> matmul_rows: array<array<vec4f, matmul_down + 1>, matmul_depth>;
var<workgroup> matmul_columns: array<array<vec4f, ACROSS + 1>, matmul_depth>;

// The k and the four that a thread copies. Neighbouring threads read neighbouring memory.
fn matmul_slot(slot: i32, fours: i32, k_stride: i32) -> vec2i {
    let by_k = vec2(slot % matmul_depth, slot / matmul_depth);
    return select(vec2(slot / fours, slot % fours), by_k, k_stride == 1);
}

// Four lines from `first`. Those past the end repeat the last, and their results are not stored.
fn matmul_lines(first: i32, count: i32) -> vec4i {
    return min(first + vec4(0, 1, 2, 3), vec4(count - 1));
}

fn matmul(group: i32, lane: i32) {
    let n = args.shape.low.x;
    let m = args.shape.low.y;
    var batch = group;
    let left = pop_index(&batch, ceil_div(n, 4 * ACROSS)) * 4 * ACROSS;
    let top = pop_index(&batch, ceil_div(m, 4 * matmul_down)) * 4 * matmul_down;
    var place = place_of(batch * m * n);
    let a_first = offset(place, args.a_strides);
    let b_first = offset(place, args.b_strides);
    let a_step = args.a_strides.low.xy;  // along k, and along the lines
    let b_step = args.b_strides.low.yx;
    let row = top + 4 * (lane / ACROSS);
    let column = left + 4 * (lane % ACROSS);

    var sums: array<vec4f, 4>;
    if (has_start) {
        let rows = offset(place, args.start_strides) + matmul_lines(row, m) * args.start_strides.low.y;
        let columns = matmul_lines(column, n) * args.start_strides.low.x;
        for (var i = 0; i < 4; i++) {
            let at = rows[i] + columns;
            sums[i] = vec4(load_start(at.x), load_start(at.y), load_start(at.z), load_start(at.w));
        }
    }
    for (var first = 0; first < args.inner; first += matmul_depth) {
        for (var slot = lane; slot < matmul_depth * matmul_down; slot += THREADS) {
            let to = matmul_slot(slot, matmul_down, a_step.x);
            var four = vec4f();
            if (first + to.x < args.inner) {
                let at = a_first + (first + to.x) * a_step.x + matmul_lines(top + 4 * to.y, m) * a_step.y;
                four = vec4(load_a(at.x), load_a(at.y), load_a(at.z), load_a(at.w));
            }
            matmul_rows[to.x][to.y] = four;
        }
        for (var slot = lane; slot < matmul_depth * ACROSS; slot += THREADS) {
            let to = matmul_slot(slot, ACROSS, b_step.x);
            var four = vec4f();
            if (first + to.x < args.inner) {
                let at = b_first + (first + to.x) * b_step.x + matmul_lines(left + 4 * to.y, n) * b_step.y;
                four = vec4(load_b(at.x), load_b(at.y), load_b(at.z), load_b(at.w));
            }
            matmul_columns[to.x][to.y] = four;
        }
        workgroupBarrier();
        if (row < m) {
            for (var k = 0; k < matmul_depth; k++) {
                let a = matmul_rows[k][lane / ACROSS];
                let b = matmul_columns[k][lane % ACROSS];
                sums[0] = fma(a.xxxx, b, sums[0]);
                sums[1] = fma(a.yyyy, b, sums[1]);
                sums[2] = fma(a.zzzz, b, sums[2]);
                sums[3] = fma(a.wwww, b, sums[3]);
            }
        }
        workgroupBarrier();
    }
    // The sums move up as they are used, so that no index into them is a variable.
    for (var i = row; i < min(row + 4, m); i++) {
        var line = sums[0];
        sums = array(sums[1], sums[2], sums[3], line);
        for (var j = column; j < min(column + 4, n); j++) {
            place.low.x = j;
            place.low.y = i;
            run_program(place, line.x);
            line = line.yzwx;
        }
    }
}
