website:
  sidebar:
    contents:
      - index.ipynb
      - results.ipynb
      - section: Guides
        contents:
          - guides/own_videos.ipynb
          - guides/datasets.ipynb
          - guides/reproducing.ipynb
          - guides/clusters.ipynb
          - guides/extending.ipynb
          - guides/editing.ipynb
      - section: Reference
        contents:
          - guides/settings.ipynb
          - guides/formats.ipynb
          - guides/differences.ipynb
          - guides/performance.ipynb
          - asking.ipynb
          - predicting.ipynb
          - api.ipynb
          - cli.ipynb
      - section: TranSTR
        contents:
          - transtr/topk.ipynb
          - transtr/attention.ipynb
          - transtr/rationalization.ipynb
          - transtr/reasoning.ipynb
          - transtr/decoder.ipynb
          - transtr/text.ipynb
          - videoqa/text_encoders.ipynb
          - transtr/answerer.ipynb
          - transtr/model.ipynb
          - transtr/dropout.ipynb
      - section: Our TranSTR recipe
        contents:
          - transtr/relevance.ipynb
          - videoqa/text_scorer.ipynb
          - videoqa/centring.ipynb
          - videoqa/frozen_text.ipynb
      - section: SAMNet
        contents:
          - samnet/config.ipynb
          - samnet/encoders.ipynb
          - samnet/sparse.ipynb
          - samnet/controller.ipynb
          - samnet/memory.ipynb
          - samnet/cell.ipynb
          - samnet/model.ipynb
          - samnet/guidance.ipynb
      - section: COG and COG-Long
        contents:
          - cog/vocabulary.ipynb
          - cog/language.ipynb
          - cog/solver.ipynb
          - cog/generator.ipynb
          - cog/render.ipynb
          - cog/arrays.ipynb
          - cog/files.ipynb
          - cog/long.ipynb
          - cog/detector.ipynb
      - section: Experiments
        contents:
          - experiments/demo.ipynb
          - experiments/transtr_table1.ipynb
          - experiments/transtr_table2.ipynb
          - experiments/transtr_table3.ipynb
          - experiments/transtr_table4.ipynb
          - experiments/transtr_table5.ipynb
          - experiments/transtr_table6.ipynb
          - experiments/transtr_figure1.ipynb
          - experiments/transtr_figure3.ipynb
          - experiments/transtr_figure4.ipynb
          - experiments/transtr_figure5.ipynb
          - experiments/transtr_figure6.ipynb
          - experiments/transtr_released.ipynb
          - experiments/samnet_figure3.ipynb
          - experiments/samnet_figure4.ipynb
          - experiments/samnet_ablations.ipynb
          - experiments/coglong_shortcuts.ipynb
          - experiments/video_length.ipynb
      - section: Comparison models
        contents:
          - baselines/blind.ipynb
          - baselines/mean_pooled.ipynb
          - baselines/graphs.ipynb
          - baselines/mspan.ipynb
          - baselines/eigv.ipynb
          - baselines/vgt.ipynb
          - baselines/cog_model.ipynb
      - section: Data
        contents:
          - data/examples.ipynb
          - data/tables.ipynb
          - data/answers.ipynb
          - data/annotations.ipynb
          - data/spans.ipynb
          - data/names.ipynb
          - data/video.ipynb
          - data/pretrained.ipynb
          - data/objects.ipynb
          - data/encoders.ipynb
          - data/extraction.ipynb
          - data/journal.ipynb
          - data/store.ipynb
          - data/layouts.ipynb
          - data/features.ipynb
          - data/sources.ipynb
          - data/packing.ipynb
          - data/batches.ipynb
          - data/clips.ipynb
      - section: Training
        contents:
          - training/task.ipynb
          - training/presets.ipynb
          - training/overrides.ipynb
          - training/loop.ipynb
          - training/step.ipynb
          - training/graphs.ipynb
          - training/progress.ipynb
          - training/runs.ipynb
          - training/videoqa.ipynb
          - training/shape.ipynb
          - training/transfer.ipynb
          - training/answering.ipynb
          - training/cog.ipynb
      - section: Evaluation
        contents:
          - evaluation/accuracy.ipynb
          - evaluation/intervals.ipynb
          - evaluation/scoring.ipynb
          - evaluation/grounding.ipynb
          - evaluation/rationales.ipynb
          - evaluation/groups.ipynb
      - section: Views and reports
        contents:
          - report/explanation.ipynb
          - report/frames.ipynb
          - report/filmstrip.ipynb
          - report/answer_figure.ipynb
          - report/trace.ipynb
          - report/explorer.ipynb
          - report/tables.ipynb
          - report/plots.ipynb
          - report/diagram.ipynb
      - section: Running experiments
        contents:
          - reproduce/runner.ipynb
          - reproduce/places.ipynb
          - reproduce/scales.ipynb
          - reproduce/jobs.ipynb
          - reproduce/study.ipynb
          - reproduce/comparison.ipynb
          - reproduce/demo.ipynb
          - reproduce/complexity.ipynb
          - reproduce/costs.ipynb
          - reproduce/counts.ipynb
          - reproduce/lengths.ipynb
          - reproduce/rescoring.ipynb
      - section: Benchmarks
        contents:
          - bench/suite.ipynb
          - bench/timing.ipynb
          - bench/transtr.ipynb
          - bench/samnet.ipynb
          - bench/topk.ipynb
          - bench/cog.ipynb
          - bench/video.ipynb
          - bench/store.ipynb
          - bench/scoring.ipynb
          - bench/commands.ipynb
      - section: Foundations
        contents:
          - errors.ipynb
          - settings.ipynb
          - storage.ipynb
          - devices.ipynb
          - module.ipynb
