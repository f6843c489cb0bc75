// Random numbers and dropout. A thread mixes the key once, and draws for several elements.

fn random_bits(thread: i32) {
    let random = pk_random_prepare(load_key(0), load_key(1), args.stream);
    for (var i = u32(thread); i < u32(args.count); i += u32(args.threads)) {
        store_out(i32(i), i64_from_i32(pk_random_draw(random, i, 0u)));
    }
}

fn dropout(thread: i32) {
    let draws = pk_dropout_prepare(load_key(0), load_key(1), args.stream, args.p);
    for (var i = u32(thread); i < u32(args.count); i += u32(args.threads)) {
        store_out(i32(i), f32_multiply(load_x(i32(i)), pk_dropout_factor(draws, i, 0u)));
    }
}
