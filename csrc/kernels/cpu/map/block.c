/* Interprets an elementwise program a tile at a time: each step runs over the whole tile before the
 * next starts. A register is an alias of an operand's memory where dtype and layout allow, and
 * otherwise a buffer that stays in cache. The steps of a chain run as one, and need neither. */
#include "map.h"
#include "chain.h"

enum {
    MAX_REGISTERS = PK_MAX_INPUTS + PK_MAX_CONSTANTS + PK_MAX_STEPS,
    BUFFER_ELEMENTS = L1_REALS / 2, /* in all buffers together */
    TRANSPOSED_WIDTH = 2 * PK_CHUNK,
};

typedef union {
    _Alignas(PK_CHUNK_BYTES) real floats[PK_CHUNK];
    int64_t integers[PK_CHUNK_BYTES / sizeof(int64_t)];
} chunk;

typedef struct {
    const pk_program *program;
    const pk_instruction *instructions;
    const pk_operand *outs, *ins;
    int first_step; /* the register of step 0 */
    /* Whether the rows, being narrower than a chunk, are copied end to end to make one long row. */
    bool flattened;
    /* Whether an input is one number. That is loaded once, as a constant is. */
    bool uniform[PK_MAX_INPUTS];
    uint8_t slot[MAX_REGISTERS];            /* the buffer of a register that has one */
    const pk_operand *alias[MAX_REGISTERS]; /* the operand that a register aliases, if any */
    pk_register registers[MAX_REGISTERS];
    uint32_t passed_on; /* a bit for each step whose result only the next link of a chain reads */
    pk_link links[PK_MAX_STEPS];
} interpreter;

static int64_t chunks_in(int64_t elements) {
    return ceil_div(elements, PK_CHUNK);
}

static const pk_instruction *instructions_of(const pk_program *program) {
#if PK_ONCE_PER_ISA
    if (program->dtype == PK_I64) return PK_SYMBOL(integer_steps);
#endif
    (void)program;
    return PK_SYMBOL(float_steps);
}

static inline void fill(chunk *to, real value) {
    for (int i = 0; i < PK_CHUNK; i++) to->floats[i] = value;
}

static void fill_constant(chunk *to, const pk_program *program, int index) {
    if (PK_ONCE_PER_ISA && program->dtype == PK_I64)
        for (int i = 0; i < PK_CHUNK; i++) to->integers[i] = program->constants[index].i;
    else
        fill(to, (real)program->constants[index].f);
}

/* Makes a link of each step that can be one, and marks those that pass their result on. A link
 * that starts a chain takes its first argument as the value that is passed to it. */
static void find_chains(interpreter *m) {
    const pk_program *p = m->program;
    m->passed_on = 0;
    if (p->n_steps < 2 || p->dtype != PK_REAL) return;
    uint8_t reads[MAX_REGISTERS] = {0};
    for (int s = 0; s < p->n_steps; s++)
        for (int k = 0; k < m->instructions[p->steps[s].formula].arity; k++)
            reads[p->steps[s].args[k]]++;
    for (int o = 0; o < p->n_outputs; o++) reads[p->outputs[o]]++;
    for (int s = 0, before = m->first_step - 1; s < p->n_steps; s++, before++) {
        const pk_step *step = &p->steps[s];
        if (s && m->links[s - 1].kind && reads[before] == 1 &&
            (m->links[s] = pk_link_of(step, before)).kind)
            m->passed_on |= 1u << (s - 1);
        else
            m->links[s] = pk_link_of(step, step->args[0]);
    }
}

static bool is_passed_on(const interpreter *m, int r) {
    return m->passed_on >> (r - m->first_step) & 1;
}

/* Whether the result of a step, in register r, needs a buffer. */
static bool has_buffer(const interpreter *m, int r) {
    return !m->alias[r] && !is_passed_on(m, r);
}

static bool can_alias(const interpreter *m, const pk_operand *x) {
    return !m->flattened && x->dtype == m->program->dtype && x->col_stride == 1;
}

/* Whether writing `out` in this step would destroy an input that a later step reads. */
static bool clobbers(const interpreter *m, const pk_operand *out, int step) {
    for (int later = step + 1; later < m->program->n_steps; later++) {
        const pk_step *s = &m->program->steps[later];
        for (int k = 0; k < m->instructions[s->formula].arity; k++)
            if (s->args[k] < m->program->n_inputs && m->ins[s->args[k]].data == out->data)
                return true;
    }
    return false;
}

/* Whether an output already holds its values, since it is the memory of the input that it repeats.
 * A matmul's epilogue leaves the product so. */
static bool is_stored(const interpreter *m, int o) {
    const int r = m->program->outputs[o];
    if (r >= m->program->n_inputs) return false;
    const pk_operand *out = &m->outs[o], *in = &m->ins[r];
    return in->data == out->data && in->dtype == m->program->dtype && out->dtype == in->dtype &&
           in->row_stride == out->row_stride && in->col_stride == out->col_stride;
}

/* Decides which registers alias an operand. Returns how many others need a buffer. */
static int choose_aliases(interpreter *m) {
    const pk_program *p = m->program;
    for (int i = 0; i < p->n_inputs; i++)
        m->alias[i] = !m->uniform[i] && can_alias(m, &m->ins[i]) ? &m->ins[i] : NULL;
    for (int s = 0; s < p->n_steps; s++) m->alias[m->first_step + s] = NULL;
    for (int o = 0; o < p->n_outputs; o++) {
        int r = p->outputs[o];
        const pk_operand *out = &m->outs[o];
        /* An input that is also an output is stored last. By then another output may have
         * overwritten its memory, so it is copied to a buffer first. */
        if (r < p->n_inputs && !is_stored(m, o)) m->alias[r] = NULL;
        if (r >= m->first_step && can_alias(m, out) && !clobbers(m, out, r - m->first_step))
            m->alias[r] = out;
    }
    int buffers = 0;
    for (int i = 0; i < p->n_inputs; i++)
        if (!m->alias[i] && !m->uniform[i]) m->slot[i] = (uint8_t)buffers++;
    for (int r = m->first_step; r < m->first_step + p->n_steps; r++)
        if (has_buffer(m, r)) m->slot[r] = (uint8_t)buffers++;
    return buffers;
}

/* Lets a step take over the buffer of an earlier one whose result is dead, so that a long program
 * still has large tiles. Returns how many buffers that leaves. */
static int share_buffers(interpreter *m) {
    const pk_program *p = m->program;
    int last_read[MAX_REGISTERS] = {0}, buffers = 0, spare_count = 0;
    uint8_t spare[PK_MAX_STEPS];
    for (int s = 0; s < p->n_steps; s++)
        for (int k = 0; k < m->instructions[p->steps[s].formula].arity; k++)
            last_read[p->steps[s].args[k]] = s;
    for (int o = 0; o < p->n_outputs; o++) last_read[p->outputs[o]] = p->n_steps;
    for (int i = 0; i < p->n_inputs; i++) buffers += !m->alias[i] && !m->uniform[i];
    for (int s = 0, r = m->first_step; s < p->n_steps; s++, r++) {
        for (int k = 0; k < m->instructions[p->steps[s].formula].arity; k++) {
            int arg = p->steps[s].args[k];
            if (arg < m->first_step || !has_buffer(m, arg) || last_read[arg] != s) continue;
            spare[spare_count++] = m->slot[arg];
            last_read[arg] = -1; /* the step may read it twice */
        }
        if (has_buffer(m, r)) m->slot[r] = spare_count ? spare[--spare_count] : (uint8_t)buffers++;
    }
    return buffers;
}

static void point_at_alias(interpreter *m, int r, int64_t row, int64_t col) {
    const pk_operand *x = m->alias[r];
    char *data = (char *)((real *)x->data + row * x->row_stride + col);
    m->registers[r] = (pk_register){data, x->row_stride * (int64_t)sizeof(real), PK_CHUNK_BYTES};
}

/* A broadcast input is loaded once: one row of it, or one chunk of each row. */
static void load_input(interpreter *m, int i, chunk *buffer, pk_operand from, int64_t rows,
                       int64_t cols) {
    bool one_row = from.row_stride == 0 && !m->flattened;
    bool one_chunk = from.col_stride == 0 && !m->flattened;
    if (one_row) rows = 1;
    if (one_chunk) cols = PK_CHUNK;
    /* The lanes past the end are computed too, so they must not hold slow subnormals. */
    if (m->flattened) buffer[chunks_in(rows * cols) - 1] = (chunk){0};
    if (one_chunk && from.dtype == PK_REAL && m->program->dtype == PK_REAL)
        for (int64_t row = 0; row < rows; row++)
            fill(&buffer[row], ((const real *)from.data)[row * from.row_stride]);
    else
        pk_copy_block(&(pk_operand){buffer, m->program->dtype, cols, 1}, &from, rows, cols);
    m->registers[i] = (pk_register){(char *)buffer, one_row ? 0 : cols * (int64_t)sizeof(real),
                                    one_chunk ? 0 : PK_CHUNK_BYTES};
}

static void store_output(const interpreter *m, int r, pk_operand to, int64_t rows, int64_t cols) {
    const pk_register *x = &m->registers[r];
    pk_operand from = {x->data, m->program->dtype, x->row_step / (int64_t)sizeof(real),
                       x->chunk_step != 0};
    pk_copy_block(&to, &from, rows, cols);
}

static void run_tile(interpreter *m, int64_t row, int64_t col, int64_t rows, int64_t cols,
                     chunk *buffer) {
    const pk_program *p = m->program;
    int64_t size = chunks_in(rows * cols);
    for (int i = 0; i < p->n_inputs; i++) {
        if (m->alias[i])
            point_at_alias(m, i, row, col);
        else if (!m->uniform[i])
            load_input(m, i, buffer + m->slot[i] * size, pk_operand_at(&m->ins[i], row, col), rows,
                       cols);
    }
    const int64_t height = m->flattened ? 1 : rows, chunks = m->flattened ? size : chunks_in(cols);
    for (int s = 0, start = 0, r = m->first_step; s < p->n_steps; s++, r++) {
        if (is_passed_on(m, r)) continue;
        if (m->alias[r])
            point_at_alias(m, r, row, col);
        else
            m->registers[r] = (pk_register){(char *)(buffer + m->slot[r] * size),
                                            cols * (int64_t)sizeof(real), PK_CHUNK_BYTES};
        const pk_step *step = &p->steps[start];
        if (start == s)
            m->instructions[step->formula].run(&m->registers[r], m->registers, step->args, height,
                                               chunks);
        else
            run_chain(&m->registers[r], &m->registers[step->args[0]], m->registers,
                      &m->links[start], s + 1 - start, height, chunks);
        start = s + 1;
    }
    for (int o = 0; o < p->n_outputs; o++) {
        int r = p->outputs[o];
        if (r < m->first_step ? !is_stored(m, o) : m->alias[r] != &m->outs[o])
            store_output(m, r, pk_operand_at(&m->outs[o], row, col), rows, cols);
    }
}

static bool any_transposed(const pk_operand *operands, int count) {
    for (int i = 0; i < count; i++)
        if (pk_operand_transposed(&operands[i])) return true;
    return false;
}

/* Runs columns [first, end), which are either a whole number of chunks or less than one. */
static void run_columns(interpreter *m, int64_t rows, int64_t first, int64_t end) {
    const pk_program *p = m->program;
    chunk buffer[BUFFER_ELEMENTS / PK_CHUNK];
    int64_t width = end - first, height = rows;
    m->flattened = width < PK_CHUNK;
    int buffers = choose_aliases(m);
    /* One step or chain with no buffer has nothing to keep in cache, and takes the block whole. */
    bool tiled = buffers > 0 || p->n_steps - __builtin_popcount(m->passed_on) > 1;
    if (tiled && chunks_in(rows * width) * (buffers + 1) > BUFFER_ELEMENTS / PK_CHUNK) {
        if (p->n_steps > 2) buffers = share_buffers(m);
        int tile = BUFFER_ELEMENTS / PK_CHUNK / (buffers + 1) * PK_CHUNK;
        bool square = rows > 1 && (any_transposed(m->ins, p->n_inputs) ||
                                   any_transposed(m->outs, p->n_outputs));
        width = imin(width, square ? TRANSPOSED_WIDTH : tile);
        height = tile / (int)width;
    }
    for (int64_t row = 0; row < rows; row += height)
        for (int64_t col = first; col < end; col += width)
            run_tile(m, row, col, imin(height, rows - row), imin(width, end - col), buffer);
}

/* Runs a program that only copies, casts or fills with no register, and returns whether it did. A
 * cast through a third dtype rounds twice, and must keep doing so, so it is left out. */
static bool try_direct_copy(const interpreter *m, int64_t rows, int64_t cols) {
    const pk_program *p = m->program;
    if (p->n_steps > 0 || p->n_outputs != 1) return false;
    const pk_operand *to = m->outs;
    if (p->outputs[0] >= p->n_inputs) {
        store_output(m, p->outputs[0], *to, rows, cols);
        return true;
    }
    const pk_operand *from = &m->ins[p->outputs[0]];
    bool rounds_once = pk_dtypes[from->dtype].compute == p->dtype || to->dtype == p->dtype ||
                       from->dtype == PK_BOOL;
    if (!rounds_once || from->data == to->data) return false;
    pk_copy_block(to, from, rows, cols);
    return true;
}

void map_block(const pk_program *program, int64_t rows, int64_t cols, const pk_operand *outs,
               const pk_operand *ins) {
    if (rows == 0 || cols == 0) return;
    interpreter m; /* no initialiser: clearing its registers would cost more than a small block */
    m.program = program;
    m.instructions = instructions_of(program);
    m.outs = outs;
    m.ins = ins;
    m.first_step = program->n_inputs + program->n_constants;
    chunk constants[PK_MAX_CONSTANTS];
    for (int c = 0; c < program->n_constants; c++) {
        fill_constant(&constants[c], program, c);
        m.registers[program->n_inputs + c] = (pk_register){(char *)&constants[c], 0, 0};
    }
    if (try_direct_copy(&m, rows, cols)) return;
    find_chains(&m);
    chunk uniforms[PK_MAX_INPUTS];
    for (int i = 0; i < program->n_inputs; i++) {
        m.uniform[i] = ins[i].col_stride == 0 && (ins[i].row_stride == 0 || rows == 1);
        if (!m.uniform[i]) continue;
        pk_copy_block(&(pk_operand){&uniforms[i], program->dtype, 0, 1}, &ins[i], 1, PK_CHUNK);
        m.registers[i] = (pk_register){(char *)&uniforms[i], 0, 0};
    }
    int64_t whole = cols - cols % PK_CHUNK;
    if (whole > 0) run_columns(&m, rows, 0, whole);
    if (whole < cols) run_columns(&m, rows, whole, cols);
}
