/* Kernels for passes over many tokens, on a CPU with AVX2 or AVX-512. No result depends on the number of threads.
 * They are built as one file, since gcc spends much of its time on the headers. */

#include "attention.c"
#include "products.c"
#include "rowwise.c"
