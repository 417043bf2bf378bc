/* A strict stand-in for libnvidia-ml.so.1, for tests only.
 *
 * It sits below the real pynvml, so a wrong argument fails as it would on a GPU. Its state is a mapped file,
 * shared by all processes. nvml.py mirrors the structures and fills them in.
 */
#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { OK, UNINITIALIZED, INVALID, NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND = 6, TOO_SMALL, NO_DRIVER = 9,
       RESET_REQUIRED = 16, IN_USE = 19, NO_ROOM = 23, WRONG_VERSION = 25 };
enum { SLOTS = 12, PARTS = 7, GPU_ENUMS = 18, CI_ENUMS = 9, PROCESSES = 16 };

typedef int64_t num;
typedef struct { num enumeration, id, slices, size, starts, max_count, sms, memory_mib; char name[32]; } Profile;
typedef struct { num live, profile_id, start, size, serial; } Part;
typedef struct { num live, profile, id, serial; Part parts[PARTS]; } Instance; /* Indexed by its start. */
typedef struct { num pid, slot; } Process;
typedef struct {
  char name[64];
  num pci_id, has_mig, has_gpm, has_counter, has_power, has_instant, mode, pending, activation, resets_limit;
  num limit_mw, default_mw, min_mw, max_mw, locked_mhz, clock_events, hidden_mib, read_error;
  num architecture, persistence, passthrough, held_open, mode_changes, capability, compute_mode, given;
  double base_w, swing_w, period_s, zero_j, work_j, latched_j, latched_work_j, work_w;
  num tick;
  Profile profiles[GPU_ENUMS];
  Instance instances[SLOTS];
  Process processes[PROCESSES];
} Gpu;
typedef struct { num count, root, calls, changes, serial, fail_from, fail_until, kill_at_change, buffers, no_mig_config, branch, cuda; Gpu gpus[8]; } State;

static State *state;
static int sessions;

/* A handle packs its kind, its place and the serial number of what it points to, so a stale one is refused. */
enum { GPU = 1, MIG, GI, CI };
typedef uint64_t Handle;
static __thread int kind;
static __thread Gpu *gpu;
static __thread Instance *gi;
static __thread Part *ci;

static Handle pack(int what, Gpu *g, Instance *i, Part *p) {
  return (Handle)(p ? p->serial : i ? i->serial : 0) << 32 | what << 24 | (g - state->gpus) << 16 |
         (i ? i - g->instances : 0) << 8 | (p ? p - i->parts : 0);
}
static int unpack(Handle h) {
  unsigned g = h >> 16 & 255, i = h >> 8 & 255, p = h & 255;
  kind = h >> 24 & 255;
  if (kind < GPU || kind > CI || g >= state->count || i >= SLOTS || p >= PARTS) return 0;
  gpu = &state->gpus[g], gi = &gpu->instances[i], ci = &gi->parts[p];
  if (kind == GI) return gi->live && gi->serial == (num)(h >> 32);
  return kind == GPU || (gi->live && ci->live && ci->serial == (num)(h >> 32));
}

#define NEED(condition, code) if (!(condition)) return code
#define ENTER NEED(sessions, UNINITIALIZED); state->calls++; \
  NEED(state->calls < state->fail_from || state->calls >= state->fail_until, 999)
#define ON(what) ENTER; NEED(unpack(h) && kind == what, INVALID)
#define ON_DEVICE ENTER; NEED(unpack(h) && kind <= MIG, INVALID)
#define ROOT NEED(state->root, NO_PERMISSION)
/* Root in a container may set power, and needs one more capability to manage MIG. */
#define MIG_ROOT NEED(state->root && !state->no_mig_config, NO_PERMISSION)
/* A job or a pod sees only the instances whose starts are in the mask `given`, and is told little else. */
#define UNCONFINED NEED(!gpu->given, NO_PERMISSION)
#define SENSOR ON_DEVICE; NEED(kind == GPU, NOT_SUPPORTED); NEED(!gpu->read_error, gpu->read_error)
#define EACH(item, array) for (__typeof__(&(array)[0]) item = array; item < array + sizeof array / sizeof *item; item++)

static int changed(void) {
  if (++state->changes == state->kill_at_change) raise(SIGKILL);
  return OK;
}
static int text(char *out, unsigned room, const char *value) {
  NEED(strlen(value) < room, TOO_SMALL);
  strcpy(out, value);
  return OK;
}
static double now_s(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec / 1e9;
}

int nvmlInitWithFlags(unsigned flags) {
  if (!sessions) {
    int file = getenv("NVML_STAND_IN") ? open(getenv("NVML_STAND_IN"), O_RDWR) : -1;
    NEED(file >= 0 && lseek(file, 0, SEEK_END) == sizeof(State), NO_DRIVER);
    state = mmap(0, sizeof(State), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
  }
  sessions++;
  return OK;
}
int nvmlShutdown(void) {
  NEED(sessions, UNINITIALIZED);
  if (!--sessions) munmap(state, sizeof(State));
  return OK;
}
int nvmlSystemGetDriverVersion(char *out, unsigned room) {
  ENTER; snprintf(out, room, "%d.00-stand-in", (int)state->branch);
  return OK;
}
int nvmlSystemGetCudaDriverVersion(int *out) { ENTER; *out = state->cuda; return OK; }

/* Identity. As in the driver, a MIG device's UUID follows from its place. */
static void uuid_of(char *out, Gpu *g, Instance *i, Part *p) {
  sprintf(out, "%s-%08x-0000-0000-%04x-%012x", p ? "MIG" : "GPU", 0xa0 + (int)(g - state->gpus),
          p ? (int)(i - g->instances) : 0, p ? (int)p->start : 0);
}
int nvmlDeviceGetCount_v2(unsigned *out) { ENTER; *out = state->count; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *out) {
  ENTER; NEED(index < state->count, INVALID);
  *out = pack(GPU, &state->gpus[index], 0, 0);
  return OK;
}
int nvmlDeviceGetHandleByUUID(const char *wanted, Handle *out) {
  char uuid[96];
  ENTER;
  for (Gpu *g = state->gpus; g < state->gpus + state->count; g++)
    if (uuid_of(uuid, g, 0, 0), !strcmp(uuid, wanted)) return *out = pack(GPU, g, 0, 0), OK;
  return NOT_FOUND;
}
int nvmlDeviceGetUUID(Handle h, char *out, unsigned room) {
  char uuid[96];
  ON_DEVICE; uuid_of(uuid, gpu, gi, kind == MIG ? ci : 0);
  return text(out, room, uuid);
}
int nvmlDeviceGetName(Handle h, char *out, unsigned room) {
  char name[160], part[32] = "";
  ON_DEVICE;
  if (kind == GPU) return text(out, room, gpu->name);
  Profile *profile = &gpu->profiles[gi->profile];
  if (ci->size < profile->slices) sprintf(part, "%dc.", (int)ci->size);
  /* The compute instance's name, which has no variant such as +me. */
  sprintf(name, "%s MIG %s%.*s", gpu->name, part, (int)strcspn(profile->name, "+-"), profile->name);
  return text(out, room, name);
}
int nvmlDeviceGetCudaComputeCapability(Handle h, int *major, int *minor) {
  ON(GPU); *major = gpu->capability / 10, *minor = gpu->capability % 10;
  return OK;
}
int nvmlDeviceGetComputeMode(Handle h, unsigned *out) { ON(GPU); UNCONFINED; *out = gpu->compute_mode; return OK; }
int nvmlDeviceGetPciInfo_v3(Handle h, unsigned *out) { ON(GPU); UNCONFINED; out[7] = gpu->pci_id; return OK; }

/* MIG mode. A mode that cannot be activated comes back as a status, and stays pending. Ampere must reset,
 * which a virtual machine may not do, and which persistence mode and any open handle prevent. */
enum { AMPERE = 7 };
int nvmlDeviceGetArchitecture(Handle h, unsigned *out) { ON(GPU); *out = gpu->architecture; return OK; }
int nvmlDeviceGetPersistenceMode(Handle h, unsigned *out) { ON(GPU); *out = gpu->persistence; return OK; }
int nvmlDeviceGetVirtualizationMode(Handle h, unsigned *out) { ON(GPU); *out = gpu->passthrough; return OK; }
int nvmlDeviceGetMinorNumber(Handle h, unsigned *out) { ON(GPU); *out = 7 - (gpu - state->gpus); return OK; }
static int reset_status(void) {
  if (gpu->architecture != AMPERE) return OK;
  return gpu->persistence || gpu->held_open ? IN_USE : gpu->passthrough ? RESET_REQUIRED : OK;
}
static int alive(Process *p) { return p->pid && !kill(p->pid, 0); }
static int busy(int slot) {
  EACH(p, gpu->processes) if (alive(p) && (slot < 0 || p->slot == slot)) return 1;
  return 0;
}
int nvmlDeviceGetMigMode(Handle h, unsigned *mode, unsigned *pending) {
  ON(GPU); NEED(gpu->has_mig, NOT_SUPPORTED);
  *mode = gpu->mode, *pending = gpu->pending;
  return OK;
}
int nvmlDeviceSetMigMode(Handle h, unsigned mode, unsigned *status) {
  ON(GPU); NEED(gpu->has_mig, NOT_SUPPORTED); NEED(mode < 2, INVALID); MIG_ROOT;
  EACH(i, gpu->instances) NEED(mode || !i->live, IN_USE);
  gpu->pending = mode;
  *status = gpu->mode == mode ? OK : busy(-1) ? IN_USE : gpu->activation ? gpu->activation : reset_status();
  if (gpu->mode != mode && !*status) {
    gpu->mode = mode, gpu->mode_changes++;
    if (gpu->resets_limit) gpu->limit_mw = gpu->default_mw;
  }
  return changed();
}

/* GPU instances. Only the first call takes an enum; the others take an id. */
typedef struct { unsigned version, id, p2p, slices, count, sms, engines[5]; uint64_t memory; char name[96]; } GiProfile;
typedef struct { unsigned start, size; } Spot;
static Profile *by_id(unsigned id) {
  EACH(p, gpu->profiles) if (p->slices && p->id == id) return p;
  return 0;
}
int nvmlDeviceGetGpuInstanceProfileInfoV(Handle h, unsigned enumeration, GiProfile *out) {
  ON(GPU); UNCONFINED; NEED(enumeration < GPU_ENUMS, INVALID); NEED(out->version == (2 << 24 | sizeof *out), WRONG_VERSION);
  EACH(p, gpu->profiles) if (gpu->mode && p->slices && p->enumeration == enumeration) {
    out->id = p->id, out->slices = p->slices, out->count = p->max_count, out->sms = p->sms;
    out->memory = p->memory_mib;
    sprintf(out->name, "MIG %s", p->name);
    return OK;
  }
  return NOT_SUPPORTED;
}
int nvmlDeviceGetGpuInstancePossiblePlacements_v2(Handle h, unsigned id, Spot *out, unsigned *count) {
  ON(GPU); MIG_ROOT; NEED(by_id(id), INVALID);
  *count = 0;
  for (unsigned start = 0; start < SLOTS; start++) if (by_id(id)->starts >> start & 1) {
    if (out) out[*count] = (Spot){start, by_id(id)->size};
    ++*count;
  }
  return OK;
}
int nvmlDeviceCreateGpuInstanceWithPlacement(Handle h, unsigned id, Spot *spot, Handle *out) {
  ON(GPU); MIG_ROOT; NEED(gpu->mode, NOT_SUPPORTED);
  Profile *wanted = by_id(id);
  NEED(wanted && spot->start < SLOTS && wanted->starts >> spot->start & 1 && spot->size == wanted->size, INVALID);
  num same = 0;
  EACH(i, gpu->instances) if (i->live) {
    num start = i - gpu->instances;
    NEED(start + gpu->profiles[i->profile].size <= spot->start || spot->start + spot->size <= start, NO_ROOM);
    same += &gpu->profiles[i->profile] == wanted;
  }
  NEED(same < wanted->max_count, NO_ROOM);
  gi = &gpu->instances[spot->start];
  *gi = (Instance){1, wanted - gpu->profiles, 1 + (spot->start * 5 + 3) % 13, ++state->serial};
  *out = pack(GI, gpu, gi, 0);
  return changed();
}
int nvmlDeviceGetGpuInstances(Handle h, unsigned id, Handle *out, unsigned *count) {
  ON(GPU); MIG_ROOT; NEED(gpu->mode, NOT_SUPPORTED); NEED(by_id(id), INVALID);
  *count = 0;
  EACH(i, gpu->instances) if (i->live && gpu->profiles[i->profile].id == id) out[(*count)++] = pack(GI, gpu, i, 0);
  return OK;
}
int nvmlDeviceGetGpuInstanceById(Handle h, unsigned id, Handle *out) {
  ON(GPU); MIG_ROOT;
  EACH(i, gpu->instances) if (i->live && i->id == id) return *out = pack(GI, gpu, i, 0), OK;
  return NOT_FOUND;
}
typedef struct { Handle device; unsigned id, profile_id; Spot spot; } GiInfo;
int nvmlGpuInstanceGetInfo(Handle h, GiInfo *out) {
  ON(GI); MIG_ROOT;
  Profile *p = &gpu->profiles[gi->profile];
  *out = (GiInfo){pack(GPU, gpu, 0, 0), gi->id, p->id, {gi - gpu->instances, p->size}};
  return OK;
}
int nvmlGpuInstanceDestroy(Handle h) {
  ON(GI); MIG_ROOT;
  EACH(p, gi->parts) NEED(!p->live, IN_USE);
  gi->live = 0;
  return changed();
}

/* Compute instances. Profile 7 exists in a 1g with more SMs than one slice has. */
typedef struct { unsigned version, id, slices, count, sms, engines[5]; char name[96]; } CiProfile;
static int part_slices(unsigned id) {
  Profile *p = &gpu->profiles[gi->profile];
  int slices = id < 5 ? (int[]){1, 2, 3, 4, 7}[id] : id == 7 && p->slices == 1 && p->sms > gpu->profiles[0].sms;
  return slices <= p->slices ? slices : 0;
}
static int part_sms(unsigned id) {
  Profile *p = &gpu->profiles[gi->profile];
  return id == 7 || (id && part_slices(id) == p->slices) ? p->sms : part_slices(id) * gpu->profiles[0].sms;
}
int nvmlGpuInstanceGetComputeInstanceProfileInfoV(Handle h, unsigned id, unsigned engines, CiProfile *out) {
  ON(GI); MIG_ROOT; NEED(id < CI_ENUMS && !engines, INVALID); NEED(part_slices(id), NOT_SUPPORTED);
  NEED(out->version == (2 << 24 | sizeof *out), WRONG_VERSION);
  out->id = id, out->slices = part_slices(id), out->sms = part_sms(id);
  out->count = gpu->profiles[gi->profile].slices / out->slices;
  return OK;
}
static int add_part(unsigned id, unsigned start, Handle *out) {
  int size = part_slices(id);
  NEED(start + size <= gpu->profiles[gi->profile].slices, NO_ROOM);
  EACH(p, gi->parts) NEED(!p->live || p->start + p->size <= start || start + size <= p->start, NO_ROOM);
  gi->parts[start] = (Part){1, id, start, size, ++state->serial};
  *out = pack(CI, gpu, gi, &gi->parts[start]);
  return changed();
}
int nvmlGpuInstanceCreateComputeInstance(Handle h, unsigned id, Handle *out) {
  ON(GI); MIG_ROOT; NEED(part_slices(id), NOT_SUPPORTED);
  for (unsigned start = 0; start < PARTS; start++) if (!add_part(id, start, out)) return OK;
  return NO_ROOM;
}
int nvmlGpuInstanceCreateComputeInstanceWithPlacement(Handle h, unsigned id, Spot *spot, Handle *out) {
  ON(GI); MIG_ROOT; NEED(part_slices(id), NOT_SUPPORTED); NEED(spot->size == part_slices(id), INVALID);
  return add_part(id, spot->start, out);
}
int nvmlGpuInstanceGetComputeInstances(Handle h, unsigned id, Handle *out, unsigned *count) {
  ON(GI); MIG_ROOT; NEED(part_slices(id), NOT_SUPPORTED);
  *count = 0;
  EACH(p, gi->parts) if (p->live && p->profile_id == id) out[(*count)++] = pack(CI, gpu, gi, p);
  return OK;
}
typedef struct { Handle device, instance; unsigned id, profile_id; Spot spot; } CiInfo;
int nvmlComputeInstanceGetInfo_v2(Handle h, CiInfo *out) {
  ON(CI); MIG_ROOT;
  *out = (CiInfo){pack(GPU, gpu, 0, 0), pack(GI, gpu, gi, 0), ci->start, ci->profile_id, {ci->start, ci->size}};
  return OK;
}
int nvmlComputeInstanceDestroy(Handle h) {
  ON(CI); MIG_ROOT; NEED(!busy(gi - gpu->instances), IN_USE);
  ci->live = 0;
  return changed();
}

/* MIG devices, which anyone may list. Their indexes have gaps and run against the order of placement. */
int nvmlDeviceGetMaxMigDeviceCount(Handle h, unsigned *out) { ON(GPU); *out = gpu->mode ? 8 : 0; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(Handle h, unsigned index, Handle *out) {
  ON(GPU); NEED(gpu->mode, NOT_SUPPORTED); NEED(index < 8, INVALID);
  unsigned next = 7;
  EACH(i, gpu->instances) EACH(p, i->parts) if (i->live && p->live) {
    if (gpu->given && !(gpu->given >> (i - gpu->instances) & 1)) continue;
    if (next == index) return *out = pack(MIG, gpu, i, p), OK;
    next -= next == 7 ? 2 : 1;
  }
  return NOT_FOUND;
}
int nvmlDeviceGetGpuInstanceId(Handle h, unsigned *out) { ON(MIG); *out = gi->id; return OK; }
typedef struct { unsigned sms, engines[5], instance_slices, compute_slices; uint64_t memory; } Attributes;
int nvmlDeviceGetAttributes_v2(Handle h, Attributes *out) {
  ON(MIG);
  Profile *p = &gpu->profiles[gi->profile];
  unsigned optical_flow = strstr(p->name, "+me") || p->slices == 7;
  *out = (Attributes){part_sms(ci->profile_id), {[4] = optical_flow}, p->slices, ci->size, p->memory_mib};
  return OK;
}

/* Tenants. With MIG on, the parent tells only root. */
#define TENANTS ON_DEVICE; NEED(kind == MIG || !gpu->mode || state->root, NO_PERMISSION)
typedef struct { unsigned pid; uint64_t memory; unsigned instance, part; } ProcessInfo;
int nvmlDeviceGetComputeRunningProcesses_v3(Handle h, unsigned *count, ProcessInfo *out) {
  TENANTS;
  unsigned room = *count;
  *count = 0;
  EACH(p, gpu->processes) if (alive(p) && (kind == GPU || p->slot == gi - gpu->instances)) {
    if (*count < room) out[*count] = (ProcessInfo){p->pid, 1 << 28};
    ++*count;
  }
  return *count > room ? TOO_SMALL : OK;
}
typedef struct { unsigned version; uint64_t total, reserved, free, used; } Memory;
int nvmlDeviceGetMemoryInfo_v2(Handle h, Memory *out) {
  TENANTS; NEED(out->version == (2 << 24 | sizeof *out), WRONG_VERSION);
  out->used = (gpu->hidden_mib + 12) << 20;
  return OK;
}

/* Power is base_w + swing_w * sin(2 pi t / period_s), plus the work_j that a test model adds as it runs.
 * The counter moves every 100 ms. */
static void latch(void) {
  num tick = now_s() * 10;
  if (tick == gpu->tick) return;
  double t = tick / 10.0, turn = 2 * M_PI / gpu->period_s;
  gpu->work_w = (gpu->work_j - gpu->latched_work_j) * 10 / (tick - gpu->tick);
  gpu->latched_work_j = gpu->work_j, gpu->tick = tick;
  gpu->latched_j = gpu->base_w * t + gpu->swing_w / turn * (1 - cos(turn * t)) + gpu->work_j;
}
static unsigned milliwatts(void) {
  latch();
  return 1000 * (gpu->base_w + gpu->swing_w * sin(2 * M_PI * now_s() / gpu->period_s) + gpu->work_w);
}
int nvmlDeviceGetPowerUsage(Handle h, unsigned *out) {
  SENSOR; NEED(gpu->has_power, NOT_SUPPORTED);
  *out = milliwatts();
  return OK;
}
typedef struct { unsigned id, scope; int64_t time, latency; unsigned type, code; uint64_t value; } Field;
int nvmlDeviceGetFieldValues(Handle h, int count, Field *fields) {
  SENSOR;
  for (Field *f = fields; f < fields + count; f++) {
    f->code = f->id == 186 && !f->scope && gpu->has_power && gpu->has_instant ? OK : NOT_SUPPORTED;
    f->value = f->code ? 0 : milliwatts();
  }
  return OK;
}
int nvmlDeviceGetTotalEnergyConsumption(Handle h, uint64_t *out) {
  SENSOR; NEED(gpu->has_counter, NOT_SUPPORTED);
  latch();
  *out = 1000 * fmax(0, gpu->latched_j - gpu->zero_j);
  return OK;
}
int nvmlDeviceGetUtilizationRates(Handle h, unsigned *out) {
  SENSOR; NEED(!gpu->mode, NOT_SUPPORTED);
  out[0] = 40, out[1] = 20;
  return OK;
}
int nvmlDeviceGetTemperature(Handle h, unsigned sensor, unsigned *out) {
  SENSOR; *out = 30 + milliwatts() / 10000;
  return OK;
}
int nvmlDeviceGetCurrentClocksEventReasons(Handle h, uint64_t *out) { SENSOR; *out = gpu->clock_events; return OK; }

/* Settings. */
int nvmlDeviceGetPowerManagementLimit(Handle h, unsigned *out) { ON(GPU); UNCONFINED; *out = gpu->limit_mw; return OK; }
int nvmlDeviceGetEnforcedPowerLimit(Handle h, unsigned *out) { ON(GPU); *out = gpu->limit_mw; return OK; }
int nvmlDeviceGetPowerManagementLimitConstraints(Handle h, unsigned *low, unsigned *high) {
  ON(GPU); UNCONFINED; *low = gpu->min_mw, *high = gpu->max_mw;
  return OK;
}
int nvmlDeviceSetPowerManagementLimit(Handle h, unsigned limit) {
  ON(GPU); ROOT; NEED(gpu->min_mw <= limit && limit <= gpu->max_mw, INVALID);
  gpu->limit_mw = limit;
  return changed();
}
enum { MEMORY_MHZ = 1593, TOP_MHZ = 1410, LOW_MHZ = 210, STEP_MHZ = 15 };
int nvmlDeviceGetMaxClockInfo(Handle h, unsigned type, unsigned *out) {
  ON(GPU); *out = type == 2 ? MEMORY_MHZ : TOP_MHZ;
  return OK;
}
int nvmlDeviceGetClockInfo(Handle h, unsigned type, unsigned *out) {
  SENSOR; *out = type == 2 ? MEMORY_MHZ : gpu->locked_mhz ? gpu->locked_mhz : TOP_MHZ;
  return OK;
}
int nvmlDeviceGetSupportedGraphicsClocks(Handle h, unsigned memory, unsigned *count, unsigned *out) {
  ON(GPU); NEED(memory == MEMORY_MHZ, NOT_FOUND);
  unsigned room = *count;
  *count = (TOP_MHZ - LOW_MHZ) / STEP_MHZ + 1;
  NEED(room >= *count, TOO_SMALL);
  for (unsigned i = 0; i < *count; i++) out[i] = TOP_MHZ - i * STEP_MHZ;
  return OK;
}
int nvmlDeviceSetGpuLockedClocks(Handle h, unsigned low, unsigned high) {
  ON(GPU); ROOT; NEED(LOW_MHZ <= low && low <= high && high <= TOP_MHZ, INVALID);
  gpu->locked_mhz = high;
  return changed();
}
int nvmlDeviceResetGpuLockedClocks(Handle h) { ON(GPU); ROOT; gpu->locked_mhz = 0; return changed(); }

/* GPM. Every metric reads 50% plus the instance's id, between samples over 100 ms apart. */
typedef struct { double time_s; unsigned id; } Sample;
typedef struct { unsigned id, code; double value; char *names[3]; } Metric;
typedef struct { unsigned version, count; Sample *first, *second; Metric metrics[]; } Request;
int nvmlGpmQueryDeviceSupport(Handle h, unsigned *out) { ON(GPU); UNCONFINED; out[1] = gpu->has_gpm; return OK; }
int nvmlGpmSampleAlloc(Sample **out) { ENTER; state->buffers++; *out = calloc(1, sizeof(Sample)); return OK; }
int nvmlGpmSampleFree(Sample *sample) { ENTER; state->buffers--; free(sample); return OK; }
int nvmlGpmSampleGet(Handle h, Sample *out) { SENSOR; *out = (Sample){now_s(), 0}; return OK; }
int nvmlGpmMigSampleGet(Handle h, unsigned id, Sample *out) {
  SENSOR;
  EACH(i, gpu->instances) if (i->live && i->id == id) return *out = (Sample){now_s(), id}, OK;
  return INVALID;
}
int nvmlGpmMetricsGet(Request *r) {
  ENTER; NEED(r->version == 1 && r->first->time_s && r->second->time_s - r->first->time_s > 0.1, INVALID);
  for (unsigned i = 0; i < r->count; i++) r->metrics[i].code = OK, r->metrics[i].value = 50 + r->second->id;
  return OK;
}
