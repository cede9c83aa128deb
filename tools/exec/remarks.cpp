#include "remarks.hpp"

#include <array>

namespace isobit::exec {
namespace {

constexpr auto kWithoutEffect = std::to_array<Remark>({
    {"--memPoolSize,--workspace",
     "as in TensorRT it does not limit the inner tensors, and isobit's kernels need no other memory"},
    {"--timingCacheFile,--errorOnTimingCacheMiss",
     "isobit keeps timings and kernels in its cache folder, which $ISOBIT_CACHE names"},
    {"--avgTiming,--minTiming,--maxTactics,--heuristic,--tilingOptimizationLevel,--l2LimitForTiling",
     "--builderOptimizationLevel alone decides what is timed"},
    {"--tacticSources,--preview,--decomposableAttentions,--nativeInstanceNorm,--pluginInstanceNorm",
     "isobit has only kernels of its own, and no choice among them changes a bit"},
    {"--explicitBatch,--batch,--maxBatch", "the batch is always an axis of the inputs"},
    {"--useSpinWait,--noSpinWait,--sleepTime,--idleTime",
     "runs follow each other at once, and each is timed by itself"},
    {"--noCudaGraph", "a run on a GPU is always one CUDA graph"},
    {"--avgRuns", "every run is timed by itself"},
    {"--percentile", "the summary has 90, 95 and 99, and --exportTimes writes every time"},
    {"--separateProfileRun", "the profile is always a run of its own"},
    {"--profilingVerbosity,--nvtxMode", "an engine always keeps the names of its nodes"},
    {"--versionCompatible,--vc,--excludeLeanRuntime,--useRuntime,--leanDLLPath,--tempdir,--tempfileControls",
     "every engine file loads in later releases, and holds no runtime"},
    {"--hardwareCompatibilityLevel", "an engine is compiled again for the GPU that loads it"},
    {"--directIO", "inputs and outputs are always row-major"},
    {"--maxAuxStreams", "a run uses one stream"},
    {"--threads", "each stream always has a thread of its own"},
    {"--exposeDMA", "transfers never overlap a run of their stream"},
    {"--useManagedMemory,--allocationStrategy,--persistentCacheRatio,--monitorMemory",
     "a context reserves ordinary memory for its profile"},
    {"--allowWeightStreaming", "the weights always stay on the GPU"},
    {"--refit,--dumpRefit", "isobit.refit takes any engine, and replaces all its weights"},
    {"--noCompilationCache", "compiled kernels share the cache that --noBuilderCache turns off"},
    {"--distributiveIndependence", "the same inputs always give the same bits, wherever they lie in a batch"},
    {"--asyncFileReader", "an engine file is always mapped into memory"},
    {"--timeDeserialize", "the time to load is always printed"},
    {"--allowGPUFallback", "nothing runs on a DLA"},
    {"--ignoreParsedPluginLibs", "only --staticPlugins loads a library"},
    {"--minShapesCalib,--optShapesCalib,--maxShapesCalib,--calibProfile",
     "the samples of --loadInputs have the shapes that are run"},
});

constexpr auto kRefused = std::to_array<Remark>({
    {"--calib",
     "a calibration cache holds TensorRT's scales for tensors of its own. Pass samples with --loadInputs, or a model "
     "with Q/DQ nodes"},
    {"--useDLACore,--buildDLAStandalone,--layerDeviceTypes,--uint8AsymmetricQuantizationDLA,--reportCapabilityDLA,"
     "--adjustForDLA",
     "isobit has no back end for the DLA. Leave the flag out"},
    {"--safe,--consistency,--restricted,--dumpKernelText,--remoteAutoTuningConfig,--safetyPlugins",
     "isobit has no certified runtime. Leave the flag out"},
    {"--deploy,--model,--output,--uff,--uffInput,--uffNHWC", "isobit reads neither Caffe nor UFF. Pass --onnx"},
    {"--stripWeights,--stripAllWeights,--weightless,--weightStreamingBudget",
     "an engine always holds all its weights. Leave the flag out"},
    {"--refitFromOnnx,--timeRefit", "use isobit.refit, or build from the new model"},
    {"--markDebug,--markUnfusedTensorsAsDebugTensors,--saveDebugTensors,--saveAllDebugTensors",
     "use `isobit run --outputs NAME --save FILE`, which changes no bit"},
    {"--dumpRawBindingsToFile", "pass --exportOutput, whose values restore every bit"},
    {"--dynamicPlugins,--setPluginsToSerialize,--enablePluginOverride",
     "an engine holds no plugin's code. Pass isobit plugins with --staticPlugins"},
    {"--runtimePlatform", "isobit runs only on Linux. Leave the flag out"},
    {"--cpuOnly", "pass --target=sm_90 or another architecture, which builds without a GPU"},
    {"--getPlanVersionOnly", "use `isobit inspect`"},
    {"--loadRefOutputs,--refPair,--accuracyThreshold,--accuracyAlgorithm,--atol,--rtol", "use `isobit check`"},
    {"--setBuildRoute,--helpBuildRoute,--tuneBuildRoutes,--tuneBuildRouteFile,--tuningSearch,--tuningCacheFile,"
     "--tuningTimeOut,--saveAllEngines,--continue,--dryRun",
     "isobit has no build routes. Pass --builderOptimizationLevel=5 to time the most kernels"},
});

}  // namespace

std::span<const Remark> flags_without_effect() { return kWithoutEffect; }
std::span<const Remark> refused_flags() { return kRefused; }

}  // namespace isobit::exec
