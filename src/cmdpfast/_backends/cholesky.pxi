# The part of `cpu.pyx` that forwards to the sparse Cholesky factorisation.

cdef extern from "cholesky.h" nogil:
    ctypedef struct cf_assembly_tree:
        int32_t front_count
        const int32_t *first_descendants
        const int32_t *starts
        const int32_t *indices
        const int64_t *index_ptr
        const int64_t *offsets

    cf_status cf_dissect_graph(cf_thread_pool *, int32_t, const int64_t *, const int32_t *,
                               int32_t *, int32_t *, int32_t *, int32_t *)
    cf_status cf_compute_cholesky(cf_thread_pool *, const cf_assembly_tree *, double, double *)
    cf_status cf_solve_lower(cf_thread_pool *, const cf_assembly_tree *, const double *, int64_t,
                             double *)
    cf_status cf_solve_upper(cf_thread_pool *, const cf_assembly_tree *, const double *, double *)


def dissect_graph(ThreadPool thread_pool, const int64_t[::1] ptr, const int32_t[::1] neighbours):
    """Each vertex's front; then each front's parent, and its first descendant."""
    cdef cf_thread_pool *handle = thread_pool.get_handle()
    cdef int32_t size = ptr.shape[0] - 1, count = 0
    cdef int32_t[::1] fronts = np.empty(size, np.int32)
    cdef int32_t[:, ::1] tree = np.empty((2, 2 * size + 1), np.int32)
    cdef cf_status status
    with nogil:
        status = cf_dissect_graph(handle, size, &ptr[0], &neighbours[0], &fronts[0], &count,
                                  &tree[0, 0], &tree[1, 0])
    thread_pool.check_status(status)
    return fronts.base, *tree.base[:, :count]


cdef class AssemblyTree:
    """A `cf_assembly_tree` over arrays that are not copied."""

    cdef cf_assembly_tree c
    cdef ThreadPool thread_pool
    cdef tuple arrays

    def __cinit__(self, ThreadPool thread_pool, const int32_t[::1] first_descendants,
                  const int32_t[::1] starts, const int32_t[::1] indices,
                  const int64_t[::1] index_ptr, const int64_t[::1] offsets):
        self.thread_pool = thread_pool
        self.arrays = (first_descendants, starts, indices, index_ptr, offsets)
        self.c = cf_assembly_tree(first_descendants.shape[0], &first_descendants[0], &starts[0],
                                  &indices[0], &index_ptr[0], &offsets[0])

    def compute_cholesky(self, double[::1] factor, double dropped_pivot):
        cdef cf_thread_pool *handle = self.thread_pool.get_handle()
        cdef cf_status status
        with nogil:
            status = cf_compute_cholesky(handle, &self.c, dropped_pivot, &factor[0])
        self.thread_pool.check_status(status)

    def solve_lower(self, const double[::1] factor, double[:, ::1] x):
        cdef cf_thread_pool *handle = self.thread_pool.get_handle()
        cdef cf_status status
        with nogil:
            status = cf_solve_lower(handle, &self.c, &factor[0], x.shape[1], &x[0, 0])
        self.thread_pool.check_status(status)

    def solve_upper(self, const double[::1] factor, double[::1] x):
        cdef cf_thread_pool *handle = self.thread_pool.get_handle()
        cdef cf_status status
        with nogil:
            status = cf_solve_upper(handle, &self.c, &factor[0], &x[0])
        self.thread_pool.check_status(status)
