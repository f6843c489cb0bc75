// Attention's softmax and its gradient, in place on a slice's scores. See launches/attention.py.
//
// A query has `args.lanes` threads. Both kernels make two passes over its keys: one sums over
// `args.summed_keys`, and the other goes over `args.other_keys`. Usually each is all of them. A
// longer row takes several grids, of which all but the first have `args.resumes`.

const query_terms = 8;  // that a thread computes between barriers

// Each query's terms are followed by a spare one, against bank conflicts.
var<workgroup> staged_terms: array<f32, (query_terms + 1) * THREADS>;
var<workgroup> query_totals: array<f32, THREADS>;
var<workgroup> query_dropout: pk_dropout;

struct Query {
    row: i32,      // in the slice
    own: i32,      // in the workgroup
    lane: i32,
    exists: bool,
    place: Axes,
    keys: i32,     // that the causal order lets it see. It may be negative.
    largest: f32,  // of its scores
    inverse: f32,  // of the sum of its exponentials
}

fn query_of(group: i32, lane: i32) -> Query {
    var query: Query;
    var own = lane;
    query.lane = pop_power(&own, args.lanes);
    query.own = own;
    query.row = group * args.group_rows + own;
    query.exists = query.row < args.rows;
    query.place = place_of(query.row);
    query.keys = select(0, min(query.place.low.y + args.diagonal + 1, args.keys), query.exists);
    if (has_key) {
        if (lane == 0) {
            // The conversions let this compile with no key, whose loads give an f32.
            let seed = I64(vec2(load_key(0)));
            let p = args.p | vec2(opaque_zero);  // see `unknown`
            query_dropout = pk_dropout_prepare(seed, I64(vec2(load_key(1))), args.stream, p);
        }
        workgroupBarrier();
    }
    return query;
}

fn pair_at(query: Query, key: i32, strides: Axes) -> i32 {
    return offset(query.place, strides) + key * strides.low.x;
}

// In scratch a hidden pair is -0, and so a pair that is seen is never -0.
fn marked(seen: bool, x: f32) -> f32 {
    let bits = bitcast<u32>(x);
    return f32_from_bits(select(hidden_bits, select(bits, 0u, bits == hidden_bits), seen));
}

fn is_seen(x: f32) -> bool {
    return bitcast<u32>(x) != hidden_bits;
}

// From the product q . k in scratch.
fn marked_score(query: Query, key: i32) -> f32 {
    var score = f32_multiply(load_scores(query.row * args.keys + key), args.scale);
    var seen = !has_mask || bool(load_mask(pair_at(query, key, args.mask_strides)));
    if (has_bias) {
        let bias = load_bias(pair_at(query, key, args.bias_strides));
        seen &= bitcast<u32>(bias) != 0xff800000u;  // -inf
        score = f32_add(score, bias);
    }
    return marked(seen, score);
}

// `at` counts from the slice's first score.
fn after_dropout(x: f32, at: i32) -> f32 {
    if (!has_key) {
        return x;
    }
    let index = i64_add(args.first_score, i64_from_i32(at));
    return f32_multiply(x, pk_dropout_factor(query_dropout, index.x, index.y));
}

// The sum of TERM(query, key) in the order of the keys, so that hidden keys change no bit. All
// threads compute the terms. The first few then add them, with a query each.
fn sum_over_keys(query: Query, group: i32, lane: i32) -> f32 {
    let first_row = group * args.group_rows;
    let adds = lane < min(args.group_rows, args.rows - first_row);
    let queries = args.shape.low.y;
    let last_query = min(first_row % queries + args.group_rows, queries) - 1;
    let end = min(last_query + args.diagonal + 1, args.summed_keys.y);
    let span = query_terms * args.lanes;
    var total = 0.0;
    if (adds && unknown(args.resumes, group) != 0) {
        total = load_carried(first_row + lane);
    }
    for (var first = args.summed_keys.x; first < end; first += span) {
        let count = (min(end - first, span) + 3) & ~3;
        for (var i = query.lane; i < count; i += args.lanes) {
            var term = 0.0;
            if (first + i < min(query.keys, end)) {
                term = TERM(query, first + i);
            }
            staged_terms[query.own * (span + 1) + i] = term;
        }
        workgroupBarrier();
        for (var i = 0; adds && i < count; i += 4) {
            let at = lane * (span + 1) + i;
            total = total + staged_terms[at] + staged_terms[at + 1];
            total = total + staged_terms[at + 2] + staged_terms[at + 3];
        }
        workgroupBarrier();
    }
    workgroupBarrier();
    if (adds) {
        query_totals[lane] = total;
        store_carried(first_row + lane, total);
    }
    workgroupBarrier();
    return query_totals[query.own];
}

fn attention_softmax_term(query: Query, key: i32) -> f32 {
    let at = query.row * args.keys + key;
    let score = load_scores(at);
    let term = pk_exp(f32_subtract(score, query.largest));
    store_scores(at, marked(is_seen(score), after_dropout(term, at)));
    return select(0.0, term, is_seen(score));
}

// The scores become the weights of the values: exp(score - largest), after dropout. Whether `max`
// keeps a NaN does not matter, since that score's term makes the sum NaN.
fn attention_softmax(group: i32, lane: i32) {
    var query = query_of(group, lane);
    let leads = query.exists && query.lane == 0;
    var largest = f32_negate(infinity());
    let end = min(query.keys, args.other_keys.y);
    for (var key = args.other_keys.x + query.lane; key < end; key += args.lanes) {
        let score = marked_score(query, key);
        store_scores(query.row * args.keys + key, score);
        largest = select(largest, max(largest, score), is_seen(score));
    }
    staged_terms[lane] = largest;
    workgroupBarrier();
    if (leads) {
        if (unknown(args.resumes, group) != 0) {
            largest = max(largest, load_stats(2 * query.row));
        }
        for (var i = lane + 1; i < lane + args.lanes; i++) {
            largest = max(largest, staged_terms[i]);
        }
        query_totals[query.own] = largest;
    }
    workgroupBarrier();
    query.largest = query_totals[query.own];
    let total = sum_over_keys(query, group, lane);
    if (leads) {
        let sees_none = f32_magnitude(total) == 0u;
        store_stats(2 * query.row, largest);
        store_stats(2 * query.row + 1, select(f32_divide(1.0, total), 0.0, sees_none));
    }
}

fn attention_softmax_grad_term(query: Query, key: i32) -> f32 {
    let at = query.row * args.keys + key;
    let score = marked_score(query, key);
    let probability = f32_multiply(pk_exp(f32_subtract(score, query.largest)), query.inverse);
    let grad = after_dropout(load_grads(at), at);
    store_scores(at, marked(is_seen(score), probability));
    if (has_key) {
        store_grads(at, grad);
    }
    return select(0.0, f32_multiply(probability, grad), is_seen(score));
}

// The scores become the probabilities after dropout. `grads` has the gradients of those, g . v,
// and they become the gradients of the scores.
fn attention_softmax_grad(group: i32, lane: i32) {
    var query = query_of(group, lane);
    if (query.exists) {
        query.largest = load_stats(2 * query.row);
        query.inverse = load_stats(2 * query.row + 1);
    }
    let mean = sum_over_keys(query, group, lane);
    let end = min(select(query.keys, args.keys, has_dbias && query.exists), args.other_keys.y);
    for (var key = args.other_keys.x + query.lane; key < end; key += args.lanes) {
        let at = query.row * args.keys + key;
        let probability = load_scores(at);
        let seen = key < query.keys && is_seen(probability);
        let grad = f32_multiply(probability, f32_subtract(load_grads(at), mean));
        store_grads(at, marked(seen, grad));
        store_dbias(pair_at(query, key, args.dbias_strides), select(0.0, grad, seen));
        if (has_key) {
            store_scores(at, marked(seen, after_dropout(probability, at)));
        }
    }
}
