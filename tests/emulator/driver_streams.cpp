// The stand-in driver: streams, capture, graphs and events.
#include <chrono>
#include <map>
#include <thread>
#include <utility>

#include "tests/emulator/driver.h"

using namespace kvx::emulator;

namespace {

using Clock = std::chrono::steady_clock;
using Graph = std::vector<Work>;

struct Capture {
  CUstreamCaptureMode mode;
  std::thread::id thread;
  Graph graph;
  bool spoiled = false;
};
std::map<const Stream*, Capture>& captures = *new std::map<const Stream*, Capture>;
thread_local CUstreamCaptureMode threadMode = CU_STREAM_CAPTURE_MODE_GLOBAL;

struct Event {
  bool timed = false;
  bool captured = false;  // by its latest record
  bool polled = false;
  Marker marker;
  std::shared_ptr<Clock::time_point> time = std::make_shared<Clock::time_point>();
};

Event& eventOf(CUevent handle) { return *reinterpret_cast<Event*>(handle); }

Capture* captureOf(CUstream handle) {
  const auto found = captures.find(&streamOf(handle));
  return found == captures.end() ? nullptr : &found->second;
}

// Spoils the captures that `forbids` picks, and gives `error` if there was one.
template <class Predicate>
CUresult spoil(CUresult error, Predicate forbids) {
  CUresult result = CUDA_SUCCESS;
  for (auto& [stream, capture] : captures) {
    if (!forbids(*stream, capture)) continue;
    capture.spoiled = true;
    result = error;
  }
  return result;
}

CUresult checkDefaultStreamUse(CUstream handle) {
  return spoil(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, [&](const Stream& stream, const Capture&) {
    return stream.blocking() && &streamOf(handle) == &Stream::standard();
  });
}

CUresult checkWaitFor(const Event& event) {
  return event.captured ? CUDA_ERROR_CAPTURED_EVENT : checkUnsafeCall();
}

}  // namespace

Stream& kvx::emulator::streamOf(CUstream handle) {
  const bool standard = !handle || handle == CU_STREAM_LEGACY;
  return standard ? Stream::standard() : *reinterpret_cast<Stream*>(handle);
}

CUresult kvx::emulator::submit(CUstream handle, Work work) {
  KVX_TRY(checkDefaultStreamUse(handle));
  if (Capture* capture = captureOf(handle)) {
    if (capture->spoiled) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    capture->graph.push_back(std::move(work));
  } else {
    streamOf(handle).enqueue(std::move(work));
  }
  return CUDA_SUCCESS;
}

CUresult kvx::emulator::checkUnsafeCall() {
  if (threadMode == CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_SUCCESS;
  return spoil(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [](const Stream&, const Capture& capture) {
    if (capture.thread == std::this_thread::get_id()) {
      return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    }
    return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL && threadMode == capture.mode;
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, threadMode);
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  KVX_ENTER();
  KVX_TRY(spoil(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [](auto&, auto&) { return true; }));
  Stream::finishAll();
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* phStream, unsigned flags) {
  KVX_ENTER();
  *phStream = reinterpret_cast<CUstream>(&Stream::create(!(flags & CU_STREAM_NON_BLOCKING)));
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream hStream) {
  KVX_ENTER();
  if (&streamOf(hStream) == &Stream::standard()) return CUDA_ERROR_INVALID_HANDLE;
  captures.erase(&streamOf(hStream));
  streamOf(hStream).destroy();
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream hStream) {
  KVX_ENTER();
  KVX_TRY(checkDefaultStreamUse(hStream));
  KVX_TRY(spoil(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                [&](const Stream& stream, auto&) { return &stream == &streamOf(hStream); }));
  KVX_TRY(checkUnsafeCall());
  streamOf(hStream).finish();
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus* captureStatus) {
  KVX_ENTER();
  const Capture* capture = captureOf(hStream);
  *captureStatus = CU_STREAM_CAPTURE_STATUS_NONE;
  if (capture) {
    *captureStatus =
        capture->spoiled ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  }
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode) {
  KVX_ENTER();
  if (&streamOf(hStream) == &Stream::standard()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (captureOf(hStream)) return CUDA_ERROR_ILLEGAL_STATE;
  captures[&streamOf(hStream)] = {mode, std::this_thread::get_id()};
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph* phGraph) {
  KVX_ENTER();
  *phGraph = nullptr;
  auto ended = captures.extract(&streamOf(hStream));
  if (!ended) return CUDA_ERROR_ILLEGAL_STATE;
  if (ended.mapped().spoiled) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  *phGraph = reinterpret_cast<CUgraph>(new Graph(std::move(ended.mapped().graph)));
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* phGraphExec, CUgraph hGraph, unsigned long long) {
  KVX_ENTER();
  *phGraphExec = reinterpret_cast<CUgraphExec>(new Graph(*reinterpret_cast<Graph*>(hGraph)));
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream hStream) {
  KVX_ENTER();
  for (const Work& work : *reinterpret_cast<Graph*>(hGraphExec)) KVX_TRY(submit(hStream, work));
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph hGraph) {
  delete reinterpret_cast<Graph*>(hGraph);
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec hGraphExec) {
  delete reinterpret_cast<Graph*>(hGraphExec);
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* phEvent, unsigned flags) {
  KVX_ENTER();
  *phEvent = reinterpret_cast<CUevent>(new Event{.timed = !(flags & CU_EVENT_DISABLE_TIMING)});
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent hEvent) {
  KVX_ENTER();
  delete &eventOf(hEvent);
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
  KVX_ENTER();
  Event& event = eventOf(hEvent);
  event = {.timed = event.timed, .captured = captureOf(hStream) != nullptr};
  KVX_TRY(submit(hStream, [time = event.time] { *time = Clock::now(); }));
  event.marker = streamOf(hStream).end();
  return CUDA_SUCCESS;
}

// The first poll finds the work still queued and the second finds it done, so that both answers are
// tested and a polling loop ends.
CUresult cuEventQuery(CUevent hEvent) {
  KVX_ENTER();
  Event& event = eventOf(hEvent);
  KVX_TRY(checkWaitFor(event));
  if (std::exchange(event.polled, true)) event.marker.reach();
  return event.marker.reached() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent hEvent) {
  KVX_ENTER();
  KVX_TRY(checkWaitFor(eventOf(hEvent)));
  eventOf(hEvent).marker.reach();
  return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  KVX_ENTER();
  for (const Event* event : {&eventOf(start), &eventOf(end)}) {
    if (!event->timed || !event->marker.stream) return CUDA_ERROR_INVALID_HANDLE;
    if (event->captured) return CUDA_ERROR_CAPTURED_EVENT;
    if (!event->marker.reached()) return CUDA_ERROR_NOT_READY;
  }
  const auto elapsed = *eventOf(end).time - *eventOf(start).time;
  *milliseconds = std::chrono::duration<float, std::milli>(elapsed).count();
  return CUDA_SUCCESS;
}
