/* _native.PackCache: the packed forms of one frozen tensor, and the means to tell that it is unchanged. */
#include "signature.h"

typedef struct {
    PyObject ob_base;
    wk_pack_cache packs;
    PyObject *tensor; /* unless owned, only compared: the cache must not keep a weight alive */
    bool owned;       /* nobody else can reach the tensor, so it cannot change */
    void *data;
    int64_t version; /* -1 for a tensor without a version counter */
} pack_cache;

static PyTypeObject *pack_cache_type;
static PyObject *version_name;

static bool read_version(PyObject *tensor, int64_t *version) {
    PyObject *number = PyObject_GetAttr(tensor, version_name);
    if (!number) return false;
    *version = PyLong_AsLongLong(number);
    Py_DECREF(number);
    return *version != -1 || !PyErr_Occurred();
}

int wk_pack_cache_for(PyObject *cache, PyObject *object, const void *data, wk_pack_cache **packs) {
    if (Py_TYPE(cache) != pack_cache_type) {
        PyErr_SetString(PyExc_TypeError, "expected a PackCache");
        return -1;
    }
    pack_cache *self = (pack_cache *)cache;
    if (self->tensor != object || self->data != data) return 0;
    int64_t version = -1;
    if (self->version != -1 && !read_version(object, &version)) return -1;
    *packs = &self->packs;
    return version == self->version;
}

bool wk_pack_cache_owns(PyObject *cache, const PyObject *object, wk_argument *input) {
    pack_cache *self = (pack_cache *)cache;
    if (Py_TYPE(cache) != pack_cache_type || !self->owned || self->tensor != object) return false;
    *input = (wk_argument){self->data, &self->packs};
    return true;
}

static PyObject *pack_cache_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *object;
    int versioned, owned = false;
    wk_tensor tensor;
    int64_t version = -1;
    if (!PyArg_ParseTuple(arguments, "Op|p", &object, &versioned, &owned) || !wk_tensor_read(object, &tensor))
        return NULL;
    if (versioned && !read_version(object, &version)) return NULL;
    pack_cache *self = (pack_cache *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->packs.frozen = true;
    self->tensor = owned ? Py_NewRef(object) : object;
    self->owned = owned;
    self->data = tensor.data;
    self->version = version;
    return (PyObject *)self;
}

static void pack_cache_dealloc(PyObject *object) {
    pack_cache *self = (pack_cache *)object;
    wk_pack_cache_clear(&self->packs);
    if (self->owned) Py_DECREF(self->tensor);
    wk_py_free_instance(object);
}

static PyObject *pack_cache_serves(PyObject *self, PyObject *object) {
    wk_tensor tensor;
    wk_pack_cache *packs;
    int serves = wk_tensor_read(object, &tensor) ? wk_pack_cache_for(self, object, tensor.data, &packs) : -1;
    return serves < 0 ? NULL : PyBool_FromLong(serves);
}

int wk_py_add_pack_cache(PyObject *module) {
    static PyMethodDef methods[] = {{"serves", pack_cache_serves, METH_O, NULL}, {NULL, NULL, 0, NULL}};
    static PyType_Slot slots[] = {{Py_tp_new, pack_cache_new},
                                  {Py_tp_dealloc, pack_cache_dealloc},
                                  {Py_tp_methods, methods},
                                  {0, NULL}};
    static PyType_Spec spec = {"wick._native.PackCache", sizeof(pack_cache), 0, Py_TPFLAGS_DEFAULT, slots};
    version_name = PyUnicode_InternFromString("_version");
    pack_cache_type = version_name ? (PyTypeObject *)PyType_FromSpec(&spec) : NULL;
    return pack_cache_type ? PyModule_AddType(module, pack_cache_type) : -1;
}
